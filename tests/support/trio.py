"""A three-member replica set whose primary can be killed with writes that no one else has."""

from contextlib import ExitStack, contextmanager, suppress

from pymongo import MongoClient
from pymongo.errors import AutoReconnect, OperationFailure

from qmigrate.runtime.client import CODEC
from qmigrate.sandbox.mongo import Mongod, join_replica_set
from support.commands import wait_until

_PATIENCE = "electionTimeoutMillis"


class Trio:
    def __enter__(self):
        with ExitStack() as stack:
            options = ("--replSet=trio", "--setParameter=enableTestCommands=1")
            self.members = [stack.enter_context(Mongod(*options)) for _ in range(3)]
            self._clients = {
                member: stack.enter_context(MongoClient(member.url(), directConnection=True))
                for member in self.members
            }
            settings = {"heartbeatIntervalMillis": 250, "catchUpTimeoutMillis": 0}
            join_replica_set("trio", self.members, settings=settings | {_PATIENCE: 1500})
            # Later elections are called, since a short time-out would fire on a busy machine.
            config = self._admin(self.primary(), "replSetGetConfig")["config"]
            config["settings"][_PATIENCE] = 10_000
            self._admin(self.primary(), "replSetReconfig", config, force=True)
            self.client = stack.enter_context(MongoClient(self.url("")))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def url(self, name):
        hosts = ",".join(member.address for member in self.members)
        return f"mongodb://{hosts}/{name}?replicaSet=trio"

    def database(self, name):
        return self.client.get_database(name, codec_options=CODEC)

    def primary(self):
        return wait_until(lambda: next(filter(self._is_primary, self.members), None))

    def wait_until_whole(self):
        def is_whole():
            status = self._admin(self.primary(), "replSetGetStatus")
            held = status["optimes"]["lastCommittedOpTime"]["t"]
            return all(
                each["state"] in (1, 2) and each["optime"]["t"] == held == status["term"]
                for each in status["members"]
            )

        wait_until(is_whole)

    @contextmanager
    def unreplicated(self):
        """What the primary takes inside this block reaches no other member until it ends."""
        self.wait_until_whole()
        primary = self.primary()
        others = [member for member in self.members if member is not primary]
        for member in others:
            self._admin(member, "configureFailPoint", "stopReplProducer", mode="alwaysOn")
        try:
            yield primary
        finally:
            for member in others:
                self._admin(member, "configureFailPoint", "stopReplProducer", mode="off")

    @contextmanager
    def failing_over(self):
        """Then the primary is killed, and what it took inside the block is rolled back."""
        with self.unreplicated() as primary:
            yield
            primary.kill()
        wait_until(lambda: any(self._elect(each) for each in self.members if each is not primary))
        primary.start()

    def _elect(self, member):
        with suppress(OperationFailure):  # the other one is further ahead
            self._admin(member, "replSetStepUp")
        return self._is_primary(member)

    def _is_primary(self, member):
        return self._admin(member, "hello")["isWritablePrimary"]

    def _admin(self, member, *command, **options):
        with suppress(AutoReconnect):  # the first use after its restart
            return self._clients[member].admin.command(*command, **options)
        return self._clients[member].admin.command(*command, **options)
