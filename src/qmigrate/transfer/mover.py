"""The right to change a target's migration record. A lease keeps two movers apart."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pymongo
from pymongo import ReturnDocument, errors

from qmigrate.errors import Unsafe
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.phase import MIGRATION, RECORD_VERSION, Phase, read_record, records
from qmigrate.transfer.target import through_failover

FOLLOW = "copy --follow"  # the one command that gives way to another
LEASE_SECONDS = 20
_RENEW_SECONDS = 1


class LeaseTaken(Unsafe):
    def __init__(
        self, message: str = "Another qmigrate took this migration over. Let it finish."
    ) -> None:
        super().__init__(message)


class Mover:
    def __init__(self, db: Database, record: Document) -> None:
        self.db = db
        self.record = record
        self.token: str = record["mover"]["token"]
        self.asked_to_leave = threading.Event()

    @property
    def phase(self) -> Phase:
        return Phase(self.record["phase"])

    def update(self, **fields: object) -> None:
        """Change the record, on a majority, only while the lease is ours. None removes a field."""
        changes = {
            "$set": {name: value for name, value in fields.items() if value is not None},
            "$unset": {name: "" for name, value in fields.items() if value is None},
            # Always a real write, so that it also confirms every earlier one on this primary.
            "$currentDate": {"mover.seen": True},
        }
        self.record = self._change(changes)

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(_RENEW_SECONDS):
            with suppress(errors.PyMongoError, LeaseTaken):  # the next write finds out
                self._change({"$currentDate": {"mover.seen": True}})

    def _change(self, changes: Document) -> Document:
        record: Document | None = through_failover()(
            records(self.db).find_one_and_update,
            _held_by(self.token),
            changes,
            return_document=ReturnDocument.AFTER,
        )
        if record is None:
            raise LeaseTaken
        if record["mover"].get("leave"):
            self.asked_to_leave.set()
        return record


@contextmanager
def hold_lease(db: Database, command: str, relieve: str | None = None) -> Iterator[Mover]:
    """`relieve` is a command that is asked to leave; any other live mover is a refusal."""
    mover, done = Mover(db, _acquire(db, command, relieve)), threading.Event()
    threading.Thread(target=mover.renew_until, args=[done], daemon=True).start()
    try:
        yield mover
    finally:
        done.set()
        with suppress(errors.PyMongoError), pymongo.timeout(5):  # or else it runs out
            records(db).delete_one(_held_by(mover.token) | {"phase": Phase.NONE})
            records(db).update_one(_held_by(mover.token), {"$unset": {"mover": ""}})


def check_lease(db: Database, token: str | None) -> None:
    """Before a write: a mover that was paused past its lease must not go on."""
    if not through_failover()(records(db).find_one, _held_by(token), {"_id": 1}):
        raise LeaseTaken


def live_mover(db: Database) -> Document | None:
    holder: Document | None = read_record(db, MIGRATION).get("mover")
    return holder if holder and not _is_gone(db, holder) else None


def _held_by(token: str | None) -> Document:
    return {**MIGRATION, "mover.token": token}


def _acquire(db: Database, command: str, relieve: str | None) -> Document:
    ours = {"token": secrets.token_hex(16), "command": command, **_process(os.getpid())}
    first_seen = None
    while True:
        holder = read_record(db, MIGRATION).get("mover")
        if holder is None or _is_gone(db, holder):
            unchanged = {
                "mover.token": holder and holder["token"],
                "mover.seen": holder and holder["seen"],
            }
            fresh = {
                "version": RECORD_VERSION,
                "phase": Phase.NONE,
                "id": secrets.token_hex(8),
                "term": 0,
            }
            update: list[Document] = [
                {
                    "$replaceWith": {
                        "$mergeObjects": [fresh, "$$ROOT", {"mover": {"$literal": ours}}]
                    }
                },
                {"$set": {"mover.seen": "$$NOW", "term": {"$add": ["$term", 1]}}},
            ]
            with suppress(errors.DuplicateKeyError):  # another mover was quicker
                record = records(db).find_one_and_update(
                    MIGRATION | unchanged, update, upsert=True, return_document=ReturnDocument.AFTER
                )
                assert record is not None
                return record
        elif holder["command"] == relieve:
            records(db).update_one(_held_by(holder["token"]), {"$set": {"mover.leave": True}})
        elif holder["machine"] == ours["machine"] or first_seen not in (None, holder["seen"]):
            # On another machine, only a renewal shows that it is alive.
            raise Unsafe(
                f"`qmigrate {holder['command']}` is at work on this target, as process "
                f"{holder['pid']} on {holder['host']}. Let it finish, or stop it."
            )
        else:
            first_seen = holder["seen"]
        time.sleep(0.05)


def _is_gone(db: Database, holder: Document) -> bool:
    if holder["machine"] == _machine():
        try:
            if _process(holder["pid"])["started"] != holder["started"]:
                return True
        except psutil.NoSuchProcess:
            return True
    now = db.command("hello")["localTime"].replace(tzinfo=None)
    return bool((now - holder["seen"].replace(tzinfo=None)).total_seconds() > LEASE_SECONDS)


def _process(pid: int) -> Document:
    process = psutil.Process(pid)
    if process.status() == psutil.STATUS_ZOMBIE:
        raise psutil.NoSuchProcess(pid)
    started = round(process.create_time() - psutil.boot_time(), 1)  # unmoved by a clock change
    return {"host": socket.gethostname(), "machine": _machine(), "pid": pid, "started": started}


def _machine() -> str:
    """Equal only where process ids mean the same: containers can share a host name."""
    if not psutil.LINUX:
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
