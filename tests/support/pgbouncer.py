"""Debian's PgBouncer in front of a test server. It is unpacked, so getting it needs no root."""

import re
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from qmigrate.sandbox.packages import cached
from qmigrate.sandbox.process import HOST, Server


class PgBouncer(Server):
    """In transaction mode. `url` is the database's URL through it."""

    def __init__(self, url, **settings):
        self._prefix = cached("pgbouncer", _unpack)
        super().__init__()
        parts = urlsplit(url)
        user = unquote(parts.username)
        self.url = f"postgresql://{parts.username}@{HOST}:{self.port}{parts.path}"
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": "users",
            "pool_mode": "transaction",
            **settings,
        }
        lines = ["[databases]", f"* = host={parts.hostname} port={parts.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        files = {"ini": "\n".join(lines), "users": f'"{user}" "{unquote(parts.password or "")}"'}
        for name, text in files.items():
            (self.directory / name).write_text(f"{text}\n")
            self.hand_over(self.directory / name)

    def command(self):
        libraries = ":".join({str(each.parent) for each in self._prefix.rglob("*.so.*")})
        return ["env", f"LD_LIBRARY_PATH={libraries}", self._prefix / "usr/sbin/pgbouncer", "ini"]

    def ping(self):
        socket.create_connection((HOST, self.port), timeout=5).close()


def _unpack(prefix):
    """With the libraries that this machine lacks, by package lists of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "lists", "partial").mkdir(parents=True)
        options = [f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]

        def apt(*arguments, check=True):
            command = ["apt-get", *options, *arguments]
            ended = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if check and ended.returncode:
                raise RuntimeError(ended.stderr.strip())
            return ended.stdout

        apt("update", check=False)  # one repository that is down does not matter yet
        steps = apt("install", "--simulate", "--no-install-recommends", "pgbouncer")
        apt("download", "pgbouncer", *re.findall(r"^Inst (lib\S+)(?<!-perl) ", steps, re.MULTILINE))
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, prefix], check=True)
