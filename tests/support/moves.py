"""Helpers for tests of a live move."""

import signal
import subprocess
import sys
from contextlib import contextmanager

from qmigrate.runtime.phase import read_phase
from qmigrate.transfer.compare import wait_for_follower
from support.commands import finish, start, wait_until
from support.tripwire import has_tripped

_KILLED_AFTER = """
import os, pkgutil, signal, sys
owner, _, name = sys.argv[1].rpartition(".")
owner = pkgutil.resolve_name("qmigrate." + owner)
step = getattr(owner, name)
def last_step(*arguments, **options):
    step(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)
setattr(owner, name, last_step)
from qmigrate.cli.app import main
main(sys.argv[2:])
"""


def killed_after(step, *arguments):
    """Run a command, and SIGKILL it as soon as the function named by `step` has returned."""
    command = [sys.executable, "-c", _KILLED_AFTER, step, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == -signal.SIGKILL, f"{step} was never reached\n{ended.stderr}"


@contextmanager
def following(source_url, target, target_url, *options):
    """A follower that is level. Unless it has ended by itself, it is killed afterwards."""
    process = start("copy", source_url, target_url, "--follow", *options)

    def is_following():
        if process.poll() is not None:
            raise AssertionError(finish(process, code=None).output)
        record = target["_qmigrate"].find_one("migration") or {}
        return (
            read_phase(target) == "following" and record.get("mover", {}).get("pid") == process.pid
        )

    try:
        wait_until(is_following)
        wait_for_follower(target)
        yield process
    except BaseException:
        process.kill()
        print(process.communicate()[1])
        raise
    finally:
        if process.poll() is None:
            process.kill()
            process.communicate()


@contextmanager
def stopped_at(wire, *arguments):
    """A command in an `armed` environment, once it has stopped itself."""
    process = start(*arguments, env=wire)
    try:
        assert has_tripped(process), finish(process, code=None).output
        yield process
    finally:
        process.kill()
        process.wait()


def woken(process, code):
    process.send_signal(signal.SIGCONT)
    return finish(process, code)


def leftovers(source):
    """Everything of qmigrate's in the source."""
    if source.engine == "mysql":
        return source.rows("""
            SELECT TABLE_NAME FROM information_schema.TABLES
            WHERE TABLE_SCHEMA = DATABASE() AND TABLE_NAME LIKE '%qmigrate%'
            UNION ALL SELECT TRIGGER_NAME FROM information_schema.TRIGGERS
            WHERE TRIGGER_SCHEMA = DATABASE() AND TRIGGER_NAME LIKE '%qmigrate%'
        """)
    return source.rows("""
        SELECT slot_name FROM pg_replication_slots WHERE database = current_database()
        UNION ALL SELECT pubname FROM pg_publication
        UNION ALL SELECT nspname FROM pg_namespace WHERE nspname LIKE '%qmigrate%'
        UNION ALL SELECT tgname FROM pg_trigger WHERE tgname LIKE '%qmigrate%'
        UNION ALL SELECT relname FROM pg_class WHERE relname LIKE '%fenced%'
    """)
