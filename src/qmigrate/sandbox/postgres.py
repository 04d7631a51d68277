"""A throw-away PostgreSQL."""

import signal
from pathlib import Path

import psycopg

from qmigrate.sandbox.packages import install
from qmigrate.sandbox.process import HOST, Server


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # a crash, but one that takes the backends along

    def __init__(self, version: str = "17", standby_of: str | None = None, **settings: str) -> None:
        self.bin = install(f"postgresql {version}.*")
        super().__init__()
        self.data = self.directory / "data"
        self._standby_of = standby_of
        self._settings = {
            "listen_addresses": HOST,
            "port": str(self.port),
            "unix_socket_directories": "",
            "wal_level": "logical",
            "timezone": "UTC",
            **settings,
        }

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres@{HOST}:{self.port}/{database}"

    def create(self) -> None:
        if self._standby_of:
            options = ["--dbname", self._standby_of, "--write-recovery-conf", "--checkpoint=fast"]
            program = "pg_basebackup"
        else:
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8"]
            program = "initdb"
        self.run([self.bin / program, "--pgdata", self.data, "--no-sync", *options])
        self.start()

    def command(self) -> list[str | Path]:
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [self.bin / "postgres", "-D", self.data, *settings]

    def ping(self) -> None:
        psycopg.connect(self.url(), connect_timeout=5).close()
