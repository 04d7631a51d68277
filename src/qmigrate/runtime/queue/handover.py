"""Running jobs while ownership changes hands. For the mover: nothing here looks at the phase."""

from typing import Any

from qmigrate.plan.model import Plan
from qmigrate.runtime.client import Database
from qmigrate.runtime.queue.claiming import new_token
from qmigrate.runtime.queue.commands import Commands
from qmigrate.runtime.queue.server import Server
from qmigrate.runtime.queue.settling import Settler, Tally

_SQL_WORKER = "sql"


class Handover:
    def __init__(self, db: Database, plan: Plan, queue: str) -> None:
        self._commands = Commands(plan, queue)
        self._server = Server(db, self._commands.queue.collection)
        self._settler = Settler(self._commands, self._server)
        self._running = self._commands.filters.running

    def count_running(self) -> int:
        """With a lease or without."""
        return self._server.collection.count_documents(self._running)

    def running_keys(self, limit: int = 20) -> list[Any]:
        jobs = self._server.collection.find(self._running, {"_id": 1}, limit=limit)
        return [job["_id"] for job in jobs]

    def requeue(self) -> Tally:
        """Make the jobs that were running in SQL ready again, without counting the attempt."""
        unleased = self._commands.filters.unleased
        return self._settler.release_all(unleased) if unleased else Tally()

    def stamp_leases(self, seconds: float | None = None) -> int:
        """Give the jobs that were running in SQL a lease. They are reaped when it ends."""
        seconds = seconds or self._commands.queue.lease_seconds
        return self._server.write(self._commands.stamp_leases(new_token(), _SQL_WORKER, seconds))

    def reap(self) -> int:
        return self._settler.reap()
