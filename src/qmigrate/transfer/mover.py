"""The right to change a target's migration record. A lease keeps two movers apart."""

import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pymongo
from pymongo import ReturnDocument, errors

from qmigrate.errors import Unsafe
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.expiry import server_time
from qmigrate.runtime.phase import MIGRATION, RECORD_VERSION, Phase, read_record, records
from qmigrate.transfer.failover import through_failover

FOLLOW = "copy --follow"  # the one command that gives way to another
LEASE_SECONDS = 20
_RELIEF_SECONDS = 60  # for a follower to finish its round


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
        self.asked_to_leave = False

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

    def change_token(self) -> None:
        """Shuts out whoever was given the old one."""
        token = secrets.token_hex(16)
        either = {**MIGRATION, "mover.token": {"$in": [self.token, token]}}  # so that it can repeat
        through_failover()(_change_record, self.db, either, {"$set": {"mover.token": token}})
        self.token = token
        self.update()

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(LEASE_SECONDS / 20):
            with suppress(errors.PyMongoError, LeaseTaken):  # the next write finds out
                self._change({"$currentDate": {"mover.seen": True}})

    def _change(self, changes: Document) -> Document:
        record = through_failover()(_change_record, self.db, _held_by(self.token), changes)
        if record is None:
            raise LeaseTaken
        self.asked_to_leave = bool(record["mover"].get("leave"))
        return record


@contextmanager
def hold_lease(db: Database, command: str, relieve: str | None = None) -> Iterator[Mover]:
    """`relieve` is a command that is asked to leave; any other live mover is a refusal."""
    ours = {"token": secrets.token_hex(16), "command": command, **_process(os.getpid())}
    with _ending_in_order():
        mover = Mover(db, through_failover()(_acquire, db, ours, relieve))
        done = threading.Event()
        threading.Thread(target=mover.renew_until, args=[done], daemon=True).start()
        try:
            yield mover
        except Exception:
            # What a successor has changed shows as all manner of errors.
            with suppress(errors.PyMongoError), pymongo.timeout(2):
                if not records(db).find_one(_held_by(mover.token), {"_id": 1}):
                    raise LeaseTaken from None
            raise
        finally:
            done.set()
            with suppress(errors.PyMongoError), pymongo.timeout(5):  # or else it runs out
                records(db).delete_one(_held_by(mover.token) | {"phase": Phase.NONE})
                records(db).update_one(_held_by(mover.token), {"$unset": {"mover": ""}})


def check_lease(db: Database, token: str) -> Document:
    """Before a write. Gives its permit: a filter that is an error once the lease may have ended.

    Between this check and the write, a process can be frozen or its network cut for any time.
    Only the server's own clock can then tell that the write is too late.
    """
    while True:
        asked = time.time()  # the one clock that counts the time that a machine was suspended
        with pymongo.timeout(LEASE_SECONDS):
            record = records(db).find_one(_held_by(token), {"mover.seen": 1})
        if not record:
            raise LeaseTaken
        if time.time() - asked < LEASE_SECONDS / 2:
            break
    deadline = record["mover"]["seen"] + timedelta(seconds=LEASE_SECONDS * 0.75)
    return {"$expr": {"$toInt": {"$cond": [{"$lt": ["$$NOW", deadline]}, "1", "too late"]}}}


def live_mover(db: Database) -> Document | None:
    holder: Document | None = read_record(db, MIGRATION).get("mover")
    return holder if holder and _exists(holder) is not False and not _lapsed(db, holder) else None


@contextmanager
def _ending_in_order() -> Iterator[None]:
    """A supervisor's SIGTERM and a lost terminal count as Ctrl-C, so that a fence comes down."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _held_by(token: str | None) -> Document:
    return {**MIGRATION, "mover.token": token}


def _change_record(
    db: Database, where: Document, changes: Document | list[Document], *, upsert: bool = False
) -> Document | None:
    with pymongo.timeout(LEASE_SECONDS):
        return records(db).find_one_and_update(
            where, changes, upsert=upsert, return_document=ReturnDocument.AFTER
        )


def _acquire(db: Database, ours: Document, relieve: str | None) -> Document:
    first_seen, asked, relief_ends = None, None, time.monotonic() + _RELIEF_SECONDS
    try:
        while True:
            record = read_record(db, MIGRATION)
            holder = record.get("mover")
            # It is ours already if the answer to an earlier try was lost.
            if holder is None or holder["token"] == ours["token"] or _is_gone(db, holder):
                if taken := _take(db, ours, holder):
                    return taken
            elif holder["command"] == relieve and record["phase"] == Phase.FOLLOWING:
                if time.monotonic() > relief_ends or (_exists(holder) and _lapsed(db, holder)):
                    raise _at_work(holder, "does not give way. End it, and run this again.")
                if asked != holder["token"]:
                    asked = holder["token"]
                    records(db).update_one(_held_by(asked), {"$set": {"mover.leave": True}})
            elif holder["machine"] == ours["machine"] or first_seen not in (None, holder["seen"]):
                # On another machine, only a renewal shows that it is alive.
                raise _at_work(holder, "is at work on this target. Let it finish, or end it.")
            else:
                first_seen = holder["seen"]
            time.sleep(0.05)
    except BaseException:
        if asked:  # or the follower would leave later, for nobody
            with suppress(errors.PyMongoError), pymongo.timeout(5):
                records(db).update_one(_held_by(asked), {"$unset": {"mover.leave": ""}})
        raise


def _take(db: Database, ours: Document, holder: Document | None) -> Document | None:
    """None if another mover was quicker."""
    unchanged = {"mover.token": holder and holder["token"], "mover.seen": holder and holder["seen"]}
    fresh = {"version": RECORD_VERSION, "phase": Phase.NONE, "id": secrets.token_hex(8), "term": 0}
    changes: list[Document] = [
        {"$replaceWith": {"$mergeObjects": [fresh, "$$ROOT", {"mover": {"$literal": ours}}]}},
        {"$set": {"mover.seen": "$$NOW", "term": {"$add": ["$term", 1]}}},
    ]
    try:
        return _change_record(db, MIGRATION | unchanged, changes, upsert=True)
    except errors.DuplicateKeyError:
        return None


def _at_work(holder: Document, trouble: str) -> Unsafe:
    who = f"`qmigrate {holder['command']}`, process {holder['pid']} on {holder['host']},"
    return Unsafe(f"{who} {trouble}")


def _is_gone(db: Database, holder: Document) -> bool:
    """A process that is known to exist keeps its lease, however long it has been suspended."""
    exists = _exists(holder)
    return _lapsed(db, holder) if exists is None else not exists


def _lapsed(db: Database, holder: Document) -> bool:
    silence = server_time(db).replace(tzinfo=None) - holder["seen"].replace(tzinfo=None)
    return bool(silence.total_seconds() > LEASE_SECONDS)


def _exists(holder: Document) -> bool | None:
    """None where the process tells nothing: it is on another machine, or it is this one."""
    if holder["machine"] != _machine() or holder["pid"] == os.getpid():
        return None
    try:
        return bool(_process(holder["pid"])["started"] == holder["started"])
    except psutil.NoSuchProcess:
        return False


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
