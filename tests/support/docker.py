"""MongoDB through testcontainers, whose own MongoDB module starts no replica set."""

from contextlib import contextmanager

from pymongo import MongoClient
from testcontainers.core.container import DockerContainer

from support.commands import wait_until


@contextmanager
def mongo_container(version):
    container = DockerContainer(f"mongo:{version}").with_exposed_ports(27017)
    with container.with_command("--replSet docker --setParameter enableTestCommands=1"):
        address = f"{container.get_container_host_ip()}:{container.get_exposed_port(27017)}"
        url = f"mongodb://{address}/?directConnection=true"
        with MongoClient(url) as client:
            client.admin.command("replSetInitiate")
            wait_until(lambda: client.admin.command("hello")["isWritablePrimary"])
        yield url
