"""Stopping a real qmigrate process at a chosen point, and changing it from outside."""

import itertools
import json
import os
import pkgutil
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

_TRIPWIRE, _WEAKENED = "TEST_TRIPWIRE", "TEST_WEAKENED"
_PATH = os.pathsep.join(map(str, [Path(__file__).with_name("startup"), Path(__file__).parents[1]]))

SHORT_LEASE = {"transfer.mover.LEASE_SECONDS": 2}
# The same limits as in production, sooner.
IMPATIENT = {
    "source.postgres.wire.SILENCE_SECONDS": 1,
    "source.postgres.fence.SILENCE_SECONDS": 2,
    "transfer.failover.ANSWER_SECONDS": 3,
    "transfer.failover.RETRY_SECONDS": 2,
    "transfer.cutover._UNDO_SECONDS": 2,
    **SHORT_LEASE,
}


def armed(step, trips=0, *, commands=(), constants=None, elsewhere=False):
    """An environment in which qmigrate stops itself with SIGSTOP.

    It stops `trips` round trips after entering the function `step`, or else just before it sends
    one of MongoDB's `commands`. With `elsewhere`, its lease says that it runs on another machine.
    """
    wire = json.dumps([step, trips, commands, constants, elsewhere])
    return os.environ | _python_path() | {_TRIPWIRE: wire}


def has_tripped(process):
    """Wait until it has stopped itself, or ended."""
    waited = os.WSTOPPED | os.WEXITED | os.WNOWAIT
    return os.waitid(os.P_PID, process.pid, waited).si_code == os.CLD_STOPPED


@contextmanager
def changed(constants):
    with ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(patch(f"qmigrate.{name}", value))
        yield


@contextmanager
def weakened(safeguard):
    """Without one safeguard, here and in every process that starts meanwhile."""
    with (
        patch.dict(os.environ, _python_path() | {_WEAKENED: safeguard}),
        changed(WEAKENINGS[safeguard]()),
    ):
        yield


def _single_writes():
    from pymongo import WriteConcern

    import qmigrate.transfer.rollback  # noqa: F401

    users = [name for name, module in sys.modules.items() if "MAJORITY" in vars(module)]
    names = [name.removeprefix("qmigrate.") for name in users if name.startswith("qmigrate.")]
    return {f"{name}.MAJORITY": WriteConcern(w=1) for name in names}


def _any_token():
    from qmigrate.runtime.queue.filters import Filters

    held = Filters.held
    return {
        "runtime.queue.filters.Filters.held": lambda self, token, ids=None: held(
            self, token if ids is None else {"$exists": True}, ids
        )
    }


def _own_snapshots():
    from qmigrate.source.postgres.connection import Connection

    begin = Connection.begin_snapshot
    return {"source.postgres.connection.Connection.begin_snapshot": lambda self, *_: begin(self)}


WEAKENINGS = {"write-concern": _single_writes, "token": _any_token, "snapshot": _own_snapshots}
_for_good = ExitStack()


def install():
    if safeguard := os.environ.get(_WEAKENED):
        _for_good.enter_context(changed(WEAKENINGS[safeguard]()))
    if wire := os.environ.pop(_TRIPWIRE, None):  # workers do not inherit it
        _arm(*json.loads(wire))


def _arm(step, trips, commands, constants, elsewhere):
    import psycopg
    from pymongo import monitoring

    machine = {"transfer.mover._machine": lambda: "elsewhere"} if elsewhere else {}
    _for_good.enter_context(changed((constants or {}) | machine))
    countdown = None

    def tick(name=None):
        if countdown and (not commands or name in commands) and next(countdown) == 0:
            signal.raise_signal(signal.SIGSTOP)

    def before(function, action):
        def wrapped(*arguments, **options):
            action()
            return function(*arguments, **options)

        return wrapped

    def begin():
        nonlocal countdown
        if not countdown:
            countdown = itertools.count(trips, -1)
            tick()

    class Listener(monitoring.CommandListener):
        def started(self, event):
            tick(event.command_name)

        def succeeded(self, event): ...

        def failed(self, event): ...

    monitoring.register(Listener())
    psycopg.Connection.execute = before(psycopg.Connection.execute, tick)
    owner, _, name = step.rpartition(".")
    owner = pkgutil.resolve_name(f"qmigrate.{owner}")
    setattr(owner, name, before(getattr(owner, name), begin))


def _python_path():
    return {"PYTHONPATH": os.pathsep.join(filter(None, [_PATH, os.environ.get("PYTHONPATH")]))}
