"""`verify`: proof that a deployment hands each job to one claimant, and keeps the plan's rules."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from bson import ObjectId
from pymongo import ReturnDocument, database
from pymongo.errors import PyMongoError

from qmigrate.errors import CheckFailed, QmigrateError
from qmigrate.plan.model import RESERVED_PREFIX
from qmigrate.runtime.client import Database, Document, mongo_errors, open_database
from qmigrate.runtime.phase import PlanArgument, find_plan, require_plan

SCRATCH_PREFIX = f"{RESERVED_PREFIX}_verify_"
_RACERS = 8
_PRIZES = 32
_ABANDONED_AFTER = timedelta(hours=1)


class Step(msgspec.Struct, frozen=True):
    name: str
    ok: bool
    milliseconds: float
    detail: str


class Verification(msgspec.Struct):
    steps: list[Step] = []
    error: QmigrateError | None = None  # of the first step that failed

    @property
    def ok(self) -> bool:
        return self.error is None

    def require_ok(self) -> None:
        if self.error:
            self.error.details["steps"] = self.steps
            raise self.error

    def run(self, name: str, step: Callable[[], str | None]) -> bool:
        started = time.perf_counter()
        try:
            with mongo_errors():
                ok, detail = True, step() or ""
        except QmigrateError as error:
            ok, detail = False, str(error)
            self.error = self.error or error
        self.steps.append(Step(name, ok, round((time.perf_counter() - started) * 1000, 1), detail))
        return ok


def verify(
    db: str | database.Database[Any], plan: PlanArgument = None, data: bool = False
) -> Verification:
    """Run the probe, then the plan's checks if there is a plan. `data` also looks for orphans."""
    report = Verification()
    with ExitStack() as stack:
        opened: list[Database] = []
        # With no database named, there is none to hold against ./qmigrate.toml.
        name = None if plan or data or not isinstance(db, str) else _stand_in_database(db)

        def connect() -> str:
            opened.append(stack.enter_context(open_database(db, name)))
            return f"database {opened[0].name}"

        if report.run("connect", connect) and _Probe(opened[0]).run(report) and not name:
            target = opened[0]
            if found := (require_plan if data else find_plan)(target, plan):
                from qmigrate.runtime.audit import plan_checks  # most of the runtime

                for step, check in plan_checks(found, data=data).items():
                    report.run(step, partial(check, target, found))
    return report


def _stand_in_database(url: str) -> str | None:
    """Where the URL names none: the user's own database, else the drivers' usual one."""
    address, _, query = url.strip().partition("?")
    if address.partition("://")[2].partition("/")[2]:
        return None
    options = {key.lower(): value for key, value in parse_qsl(query)}
    home = options.get("authsource", "admin")
    return "test" if home in ("admin", "$external") else home


class _Probe:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.scratch = db[f"{SCRATCH_PREFIX}{ObjectId()}"]

    def run(self, report: Verification) -> bool:
        steps = {
            "ping": self.ping,
            "create index": self.create_index,
            "write": self.write,
            "read": self.read,
            "update": self.update,
            "claim": self.claim,
            "claim again": self.claim_again,
            "race": self.race,
            "delete": self.delete,
        }
        try:
            return all(report.run(name, step) for name, step in steps.items())
        finally:
            # Dropping on a server that has gone would wait for it all over again.
            if (
                report.steps[-1].name != "delete"
                and self.db.client.topology_description.has_writable_server()
            ):
                with suppress(PyMongoError):
                    self.scratch.drop()

    def ping(self) -> None:
        self.db.command("ping")

    def create_index(self) -> None:
        self.scratch.create_index([("status", 1), ("_id", 1)], name="claim")

    def write(self) -> None:
        self.scratch.insert_one({"_id": "probe", "status": "new"})

    def read(self) -> None:
        found = self.scratch.find_one({"_id": "probe"})
        _expect(found == {"_id": "probe", "status": "new"}, "The document did not read back.")

    def update(self) -> None:
        result = self.scratch.update_one({"_id": "probe"}, {"$set": {"status": "pending"}})
        _expect(result.modified_count == 1, "The update changed nothing.")

    def claim(self) -> None:
        claimed = self._claim({"_id": "probe"}, "first")
        _expect(bool(claimed and claimed["worker"] == "first"), "A pending job was not claimed.")

    def claim_again(self) -> str:
        _expect(self._claim({"_id": "probe"}, "second") is None, _DOUBLE.format("one job twice"))
        return "refused, as it must be"

    def race(self) -> str:
        self.scratch.insert_many({"_id": n, "status": "pending"} for n in range(_PRIZES))

        def racer(number: int) -> list[int]:
            won: list[int] = []
            # Bounded, since a server that ignores the guard never runs out of jobs.
            while len(won) <= _PRIZES and (job := self._claim({}, f"racer {number}")):
                won.append(job["_id"])
            return won

        with ThreadPoolExecutor(_RACERS) as pool:
            claims = Counter(job for won in pool.map(racer, range(_RACERS)) for job in won)
        repeated = sum(count > 1 for count in claims.values())
        _expect(not repeated, _DOUBLE.format(f"{repeated} of {_PRIZES} raced jobs more than once"))
        _expect(len(claims) == _PRIZES, f"Only {len(claims)} of {_PRIZES} jobs were claimed.")
        return f"{_RACERS} connections, {_PRIZES} jobs, one owner each"

    def delete(self) -> None:
        try:
            deleted = self.scratch.delete_many({}).deleted_count
        finally:
            self.scratch.drop()
        _expect(deleted == _PRIZES + 1, "The delete left documents behind.")
        # A run that was killed could not clean up. Each name holds the time of its run.
        oldest = ObjectId.from_datetime(datetime.now(UTC) - _ABANDONED_AFTER)
        ours = {"name": {"$regex": f"^{SCRATCH_PREFIX}[0-9a-f]{{24}}$"}}
        for name in self.db.list_collection_names(filter=ours):
            if name < f"{SCRATCH_PREFIX}{oldest}":
                self.db.drop_collection(name)

    def _claim(self, which: Document, worker: str) -> Document | None:
        return self.scratch.find_one_and_update(
            which | {"status": "pending"},
            {"$set": {"status": "running", "worker": worker}},
            sort=[("_id", 1)],
            return_document=ReturnDocument.AFTER,
        )


_DOUBLE = (
    "DOUBLE CLAIM: this deployment handed out {}. Do not run a queue on it. "
    "Look for a proxy or an imitation of MongoDB that does not apply findAndModify atomically."
)


def _expect(holds: bool, message: str) -> None:
    if not holds:
        raise CheckFailed(message)
