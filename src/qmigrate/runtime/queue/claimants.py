"""A worker's id, in the type of the column that records it."""

import os
import secrets
import socket
from typing import Any
from uuid import UUID, uuid4

from qmigrate.errors import UsageError
from qmigrate.runtime.queue.arguments import checked_seconds
from qmigrate.runtime.queue.commands import Claimant
from qmigrate.runtime.queue.terms import Terms

WorkerId = str | int | UUID

_LONGEST_ID = 1000
_INTEGER_BITS = {"int": 31, "long": 63}


def new_claimant(terms: Terms, worker: WorkerId, lease_seconds: float | None = None) -> Claimant:
    if not isinstance(worker, WorkerId) or not 0 < len(str(worker)) <= _LONGEST_ID:
        raise UsageError(
            f"A worker's id is a string, an integer or a UUID, of 1 to {_LONGEST_ID:,} characters."
        )
    stored = {field: _stored(terms, field, worker) for field in terms.queue.running.worker}
    seconds = terms.queue.lease_seconds if lease_seconds is None else lease_seconds
    return Claimant(str(worker), stored, checked_seconds("The lease", seconds, least=0.1))


def own_id(terms: Terms) -> WorkerId:
    """An id for this process that the queue's columns can hold."""
    fields = terms.queue.running.worker
    types = {terms.type_of(field) for field in fields}
    if "uuid" in types:
        return uuid4()
    if types & _INTEGER_BITS.keys():
        return os.getpid()
    limits = [terms.columns[field].max_length for field in fields if field in terms.columns]
    room = min(filter(None, [*limits, _LONGEST_ID]))
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"[-room:]


def _stored(terms: Terms, field: str, worker: WorkerId) -> Any:
    kind, text = terms.type_of(field), str(worker)
    longest = terms.columns[field].max_length if kind else None
    try:
        if kind == "uuid":
            needed = "a UUID, such as uuid.uuid4()"
            return UUID(text)
        if kind in _INTEGER_BITS:
            needed = f"an integer of up to {_INTEGER_BITS[kind]} bits"
            if int(text).bit_length() <= _INTEGER_BITS[kind]:
                return int(text)
        elif longest and len(text) > longest:
            needed = f"at most {longest} characters"
        else:
            return text if kind else worker
    except ValueError:
        pass
    raise UsageError(
        f"The worker id {text!r} does not fit {terms.queue.collection}.{field}. Give {needed}."
    )
