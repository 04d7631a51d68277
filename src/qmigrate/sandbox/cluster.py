"""A throw-away sharded MongoDB."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from qmigrate.sandbox.mongo import Mongod, join_replica_set
from qmigrate.sandbox.process import HOST


class Member(Mongod):
    """A shard or the config server, as a replica set of one."""

    def __init__(self, name: str, *options: str, version: str, cache_gb: float = 0.25) -> None:
        super().__init__(f"--replSet={name}", *options, version=version, cache_gb=cache_gb)
        self.name = name
        self.seed = f"{name}/{self.address}"

    def create(self) -> None:
        self.start()
        join_replica_set(self.name, [self])


class Mongos(Mongod):
    def __init__(self, config: Member, version: str) -> None:
        super().__init__(version=version)
        self._config = config

    def command(self) -> list[str | Path]:
        return [
            self.bin / "mongos",
            f"--configdb={self._config.seed}",
            f"--bind_ip={HOST}",
            f"--port={self.port}",
            "--nounixsocket",
            "--setParameter=diagnosticDataCollectionEnabled=false",
        ]


class Cluster:
    """Shards, a config server and one router. Use as a context manager."""

    def __init__(self, shards: int = 2, version: str = "8.0", cache_gb: float = 0.25) -> None:
        self.config = Member("config", "--configsvr", version=version)
        self.shards = [
            Member(f"shard{n}", "--shardsvr", version=version, cache_gb=cache_gb)
            for n in range(shards)
        ]
        self.router = Mongos(self.config, version)
        self._servers = ExitStack()

    def url(self, database: str = "") -> str:
        return self.router.url(database)

    def __enter__(self) -> Self:
        members = [self.config, *self.shards]
        with ExitStack() as servers:
            for server in (*members, self.router):
                servers.push(server)
            with ThreadPoolExecutor(len(members)) as pool:
                list(pool.map(Member.create, members))
            self.router.create()
            for shard in self.shards:
                self.router.admin({"addShard": shard.seed})
            self._servers = servers.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._servers.close()
