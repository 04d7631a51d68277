"""Servers that demand TLS and SCRAM, with a database `app` and a user `mover` on each."""

import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from pymongo import MongoClient

from qmigrate.sandbox.mongo import Mongod
from qmigrate.sandbox.postgres import Postgres
from qmigrate.sandbox.process import HOST
from support.databases import SqlDatabase

PASSWORD = "s3cr@t:/?#[ü]+&= 5%"


@dataclass
class Secured:
    postgres: Postgres
    mongo: Mongod
    source: SqlDatabase  # as a superuser
    client: MongoClient  # as root
    authority: Path

    def source_url(self, password=PASSWORD, options=None):
        options = options or f"sslmode=verify-full&sslrootcert={self.authority}"
        return f"postgresql://mover:{password}@{HOST}:{self.postgres.port}/app?{options}"

    def target_url(self, password=PASSWORD, options=None):
        options = options or f"tls=true&tlsCAFile={self.authority}"
        return f"mongodb://mover:{password}@{self.mongo.address}/app?{options}"

    def set_password(self, password):
        self.source.execute(f"ALTER ROLE mover PASSWORD $text${password}$text$".encode())
        self.client.app.command("updateUser", "mover", pwd=password)


class _Postgres(Postgres):
    def start(self):
        rules = [
            f"hostssl all postgres {HOST}/32 trust",
            f"hostssl all all {HOST}/32 scram-sha-256",
        ]
        (self.data / "pg_hba.conf").write_text("\n".join(rules))
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=sandbox"
        files = ["-keyout", self.data / "server.key", "-out", self.data / "server.crt"]
        name = ["-addext", f"subjectAltName=IP:{HOST}"]
        subprocess.run(
            ["openssl", *request.split(), *files, *name], check=True, capture_output=True
        )
        self.hand_over(self.data / "server.key")
        self.hand_over(self.data / "server.crt")
        super().start()


@contextmanager
def secured_servers(postgres_version, mongo_version):
    with _Postgres(postgres_version, ssl="on", fsync="off") as postgres:
        authority, both = postgres.data / "server.crt", postgres.directory / "both.pem"
        both.write_text(authority.read_text() + (postgres.data / "server.key").read_text())
        postgres.hand_over(both)
        with SqlDatabase(postgres.url()).connection as admin:
            admin.execute("CREATE DATABASE app")
            admin.execute("CREATE ROLE mover LOGIN")
        options = [
            "--auth",
            "--tlsMode=requireTLS",
            f"--tlsCertificateKeyFile={both}",
            f"--tlsCAFile={authority}",
            "--tlsAllowConnectionsWithoutCertificates",
        ]
        with Mongod(*options, version=mongo_version) as mongo:
            tls = f"{mongo.address}/?tls=true&tlsCAFile={quote(str(authority))}"
            with MongoClient(f"mongodb://{tls}") as first:
                first.admin.command("createUser", "root", pwd="root", roles=["root"])
            source = SqlDatabase(postgres.url("app"))
            with source.connection, MongoClient(f"mongodb://root:root@{tls}") as client:
                client.app.command("createUser", "mover", pwd=PASSWORD, roles=[])
                servers = Secured(postgres, mongo, source, client, authority)
                servers.set_password(PASSWORD)
                yield servers
