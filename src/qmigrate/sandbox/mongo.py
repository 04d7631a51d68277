"""A throw-away MongoDB."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pymongo import MongoClient

from qmigrate.sandbox.packages import install
from qmigrate.sandbox.process import HOST, PATIENTLY, Server


class Mongod(Server):
    """A standalone server, or with --replSet among its options a member yet to be joined."""

    def __init__(self, *options: str, version: str = "8.0", cache_gb: float = 0.25) -> None:
        self.bin = install(f"mongodb {version}.*")
        super().__init__()
        self.address = f"{HOST}:{self.port}"
        self._options = [f"--wiredTigerCacheSizeGB={cache_gb}", *options]

    def url(self, database: str = "") -> str:
        return f"mongodb://{self.address}/{database}"

    def command(self) -> list[str | Path]:
        return [
            self.bin / "mongod",
            f"--dbpath={self.directory}",
            f"--bind_ip={HOST}",
            f"--port={self.port}",
            "--nounixsocket",
            "--setParameter=diagnosticDataCollectionEnabled=false",
            *self._options,
        ]

    def ping(self) -> None:
        socket.create_connection((HOST, self.port), timeout=5).close()

    def admin(self, command: dict[str, Any]) -> dict[str, Any]:
        client: MongoClient[dict[str, Any]]
        with MongoClient(self.url(), directConnection=True) as client:
            return client.admin.command(command)


class Mongo(Mongod):
    """A one-member replica set."""

    def __init__(self, *options: str, version: str = "8.0", cache_gb: float = 0.25) -> None:
        super().__init__("--replSet=sandbox", *options, version=version, cache_gb=cache_gb)

    def create(self) -> None:
        self.start()
        join_replica_set("sandbox", [self])


def join_replica_set(name: str, members: Sequence[Mongod], **config: object) -> None:
    """Make running servers one set, and wait for its primary."""
    hosts = [{"_id": number, "host": member.address} for number, member in enumerate(members)]
    members[0].admin({"replSetInitiate": {"_id": name, "members": hosts, **config}})
    wait_for_primary(members)


def wait_for_primary(members: Sequence[Mongod]) -> None:
    for attempt in PATIENTLY:
        with attempt:
            if not any(member.admin({"hello": 1})["isWritablePrimary"] for member in members):
                raise TimeoutError("the replica set has elected no primary")
