"""A server process on loopback, with a folder of its own, that cannot outlive its owner."""

import os
import pwd
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tenacity import Retrying, retry_if_not_exception_type, stop_after_delay, wait_fixed

from qmigrate.errors import Unreachable, UsageError
from qmigrate.sandbox.packages import cache_directory

HOST = "127.0.0.1"

# Its input closes when the owner dies, even by SIGKILL.
_WATCHDOG = 'read _; kill -KILL "$0"; sleep 1; rm -rf "$1"'


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _require_public(folder: Path, variable: str) -> None:
    for each in (folder.resolve(), *folder.resolve().parents):
        if not each.stat().st_mode & stat.S_IXOTH:
            raise UsageError(
                f"Root's sandbox runs its servers as nobody, who may not enter {each}. "
                f"Set {variable} to a folder that everyone may enter."
            )


class Server(ABC):
    """Use as a context manager. Between `kill` and `start`, the port and the data stay."""

    stop_signal = signal.SIGKILL  # the data is thrown away, so nothing needs flushing

    def __init__(self) -> None:
        self.port = free_port()
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        if self._account:
            _require_public(Path(tempfile.gettempdir()), "TMPDIR")
            _require_public(cache_directory(), "QMIGRATE_CACHE")
        self.directory = Path(tempfile.mkdtemp(prefix="qmigrate-"))
        self.log = self.directory / "log"
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._kept = False
        self.hand_over(self.directory)

    @abstractmethod
    def command(self) -> Sequence[str | Path]: ...

    @abstractmethod
    def ping(self) -> None:
        """Raise until the server takes requests."""

    def create(self) -> None:
        """Fill the folder and start for the first time."""
        self.start()

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def start(self) -> None:
        process = self._process = self._spawn(self.command())
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, str(process.pid), self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        for attempt in PATIENTLY:
            with attempt:
                if process.poll() is not None:
                    raise self._failure()
                self.ping()

    def kill(self) -> None:
        self._dismiss_watchdog()
        if self._process:
            self._process.send_signal(self.stop_signal)
            self._process.wait()

    def keep(self) -> None:
        """Leave the server running after this process ends."""
        self._kept = True
        self._dismiss_watchdog()

    def run(self, command: Sequence[str | Path]) -> None:
        if self._spawn(command).wait():
            raise self._failure()

    def hand_over(self, path: Path) -> None:
        """Give a file to the user that the server runs as."""
        if self._account:
            os.chown(path, self._account.pw_uid, self._account.pw_gid)

    def __enter__(self) -> Self:
        try:
            self.create()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if not self._kept:
            self.kill()
            shutil.rmtree(self.directory, ignore_errors=True)

    def _spawn(self, command: Sequence[str | Path]) -> subprocess.Popen[bytes]:
        account = self._account
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.directory,
                env={"PATH": os.defpath, "HOME": str(self.directory), "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                user=account.pw_uid if account else None,
                group=account.pw_gid if account else None,
                extra_groups=[] if account else None,
            )

    def _dismiss_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()
            self._watchdog = None

    def _failure(self) -> Unreachable:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-8:])
        return Unreachable(f"The sandbox's {type(self).__name__} stopped. Its log ends:\n{tail}")


PATIENTLY = Retrying(
    retry=retry_if_not_exception_type((Unreachable, KeyboardInterrupt, SystemExit)),
    stop=stop_after_delay(90),
    wait=wait_fixed(0.05),
    reraise=True,
)
