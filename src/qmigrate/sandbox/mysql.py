"""A throw-away MySQL."""

from pathlib import Path

import pymysql

from qmigrate.sandbox.packages import install
from qmigrate.sandbox.process import HOST, Server


class MySql(Server):
    def __init__(self, version: str = "8.4", **settings: str) -> None:
        self.bin = install(f"mysql-server {version}.*")
        super().__init__()
        self._settings = {
            "datadir": str(self.directory / "data"),
            "tmpdir": str(self.directory),
            "bind_address": HOST,
            "port": str(self.port),
            "socket": "",
            "loose_mysqlx": "OFF",
            "secure_file_priv": "NULL",
            # As in the official builds, which this one does not follow.
            "character_set_server": "utf8mb4",
            "collation_server": "utf8mb4_0900_ai_ci",
            **settings,
        }

    def url(self, database: str = "mysql") -> str:
        return f"mysql://root@{HOST}:{self.port}/{database}"

    def create(self) -> None:
        self.run([*self.command(), "--initialize-insecure"])
        self.start()

    def command(self) -> list[str | Path]:
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [self.bin / "mysqld", "--no-defaults", *settings]

    def ping(self) -> None:
        pymysql.connect(host=HOST, port=self.port, user="root", connect_timeout=5).close()
