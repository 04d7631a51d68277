"""The faults. Each strikes a command that has stopped at its tripwire, and lets it go on."""

import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from support.commands import run, wait_until, workers_of
from support.databases import connected
from support.tripwire import IMPATIENT, SHORT_LEASE, changed

STALL_SECONDS = 45  # by then a command must have given up; a follower waits instead


@dataclass(frozen=True)
class Fault:
    strike: Callable  # takes the story and the Victim
    through: str | None = None  # the side that the command reaches through a proxy
    constants: dict = field(default_factory=dict)
    elsewhere: bool = False
    workers: int = 1


@dataclass
class Victim:
    process: subprocess.Popen
    proxy: object
    rival: Callable  # does the same work on healthy connections
    is_follower: bool

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


def kill_primary(story, victim):
    with story.trio.failing_over():
        victim.resume()
        time.sleep(story.chance.uniform(0.05, 0.5))


def restart_postgres(story, victim):
    victim.resume()
    story.postgres.kill()
    story.postgres.start()


def cut(story, victim):
    victim.resume()
    for _ in range(story.chance.randint(1, 4)):
        victim.proxy.cut()
        time.sleep(story.chance.uniform(0, 0.05))


def stall(story, victim):
    victim.proxy.stall()
    victim.resume()
    if victim.is_follower:
        time.sleep(story.chance.uniform(1, 6))
    else:
        wait_until(lambda: victim.process.poll() is not None, STALL_SECONDS)
    victim.proxy.cut()
    victim.proxy.resume()


def signalling(number):
    def strike(story, victim):
        victim.process.send_signal(number)
        victim.resume()

    return strike


def kill_parent(story, victim):
    workers = workers_of(victim.process)
    victim.process.kill()
    wait_until(lambda: not any(map(_is_alive, workers)), 10)


def kill_worker(story, victim):
    story.chance.choice(workers_of(victim.process)).kill()
    victim.resume()


def start_second_mover(story, victim):
    assert "is at work" in run("copy", *story.urls, code=3).stderr
    victim.resume()


def freeze(story, victim):
    """It wakes only after a rival has taken its lease and done what it could."""
    with changed(SHORT_LEASE):
        victim.rival()
    victim.resume()


def executing(*statements):
    def strike(story, victim):
        statement = story.chance.choice(statements).format(story.chance.getrandbits(32))

        def execute():
            with connected(story.urls[0]) as source:
                source.execute(statement)

        thread = threading.Thread(target=execute)
        thread.start()
        thread.join(0.2)  # unless it waits for the command's snapshot
        victim.resume()
        thread.join()

    return strike


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


NOTES = 500
_REFILL = f"TRUNCATE notes; INSERT INTO notes SELECT n, {{}} FROM generate_series(1, {NOTES}) AS n"
_ALTERS = (
    "ALTER TABLE notes ALTER mark TYPE bigint USING {}",
    "ALTER TABLE notes ADD COLUMN added_{} int DEFAULT 7",
)
FAULTS = {
    "primary killed": Fault(kill_primary),
    "PostgreSQL restarted": Fault(restart_postgres),
    "source cut": Fault(cut, "source"),
    "target cut": Fault(cut, "target"),
    "source stalled": Fault(stall, "source", IMPATIENT),
    "target stalled": Fault(stall, "target", IMPATIENT),
    "killed": Fault(kill_parent, workers=2),
    "worker killed": Fault(kill_worker, workers=2),
    "Ctrl-C": Fault(signalling(signal.SIGINT), workers=2),
    "SIGTERM": Fault(signalling(signal.SIGTERM)),
    "second mover": Fault(start_second_mover, workers=2),
    "frozen past its lease": Fault(freeze, constants=IMPATIENT, elsewhere=True),
    "TRUNCATE": Fault(executing(_REFILL)),
    "ALTER": Fault(executing(*_ALTERS)),
}
