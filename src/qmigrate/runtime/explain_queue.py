"""A queue's commands with placeholders, for workers in other languages."""

from collections.abc import Sequence
from typing import Any

from qmigrate.plan.model import Plan
from qmigrate.runtime.client import Document
from qmigrate.runtime.links import Links
from qmigrate.runtime.queue.commands import LEASE_EXPIRED, Claimant, Commands
from qmigrate.runtime.queue.terms import all_of

# The builders put $literal only around text that starts with $, and any value may take a
# placeholder's place. So placeholders carry a $ while the commands are built.
_MARK = "$<"
_TOKEN, _ID, _ERROR, _WORKER = "$<token>", "$<id>", "$<error>", "$<worker>"
_WORKER_AS = {"uuid": "$<worker as uuid>", "int": "$<worker as int>", "long": "$<worker as int>"}


def explain_queue(plan: Plan, name: str) -> Document:
    commands = Commands(plan, name)
    queue, filters = commands.queue, commands.filters
    held = filters.held(_TOKEN, [_ID])
    steps: dict[str, Sequence[Document | None]] = {
        **_claim(commands),
        "heartbeat": [commands.heartbeat(held, queue.lease_seconds)],
        "complete": [commands.complete(held)],
        "fail": [commands.retry(held, _ERROR), commands.give_up(held, _ERROR)],
        "release": commands.release(held),
        "reap": _reap(commands),
    }
    deletes = any(state.delete for state in queue.states.values())
    return {
        "collection": queue.collection,
        "lease_seconds": queue.lease_seconds,
        # Where ending a job deletes it, what refers to it must then go too.
        "cascades": deletes and bool(Links(plan).into(queue.collection)),
        "commands": {step: _unmarked([*filter(None, each)]) for step, each in steps.items()},
    }


def _claim(commands: Commands) -> dict[str, list[Any]]:
    queue, steps = commands.queue, {}
    stored = {
        field: _WORKER_AS.get(commands.terms.type_of(field) or "", _WORKER)
        for field in queue.running.worker
    }
    claimant, claimable = (
        Claimant(_WORKER, stored, queue.lease_seconds),
        commands.filters.claimable(),
    )
    if paused := queue.paused:
        lookup = {"distinct": paused.collection, "key": paused.key, "query": paused.where.value}
        steps["paused"] = [lookup]
        claimable = all_of(claimable, {paused.field: {"$nin": "$<paused>"}})
    if commands.claims_directly:
        return steps | {"claim": commands.claim(claimant, _TOKEN, claimable)}
    if queue.group:
        steps["busy_groups"] = [commands.group_owners()]
    return steps | {
        "candidates": [commands.candidates(claimable, 100)],
        "claim_candidate": [commands.claim_one(claimant, _TOKEN, claimable, _ID)],
    }


def _reap(commands: Commands) -> list[Document | None]:
    steps: list[Document | None] = []
    for jobs in commands.filters.reapable():
        spent = all_of(jobs, commands.filters.last_attempt(running=True))
        steps += [
            commands.requeue(jobs, many=True),
            commands.give_up(spent, LEASE_EXPIRED, many=True),
        ]
    return [*steps, commands.drop_stray_leases()]


def _unmarked(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _unmarked(value) for name, value in node.items()}
    if isinstance(node, list):
        return [_unmarked(item) for item in node]
    return node[1:] if isinstance(node, str) and node.startswith(_MARK) else node
