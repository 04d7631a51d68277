"""Values by path, where a path is a field or its entry in _exact. Callers' values stay data."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import bson

from qmigrate.plan.model import EXACT
from qmigrate.runtime.client import CODEC, Document

Values: TypeAlias = tuple[Any, ...]  # one for each of some paths

IN_EXACT = f"{EXACT}."
_DROP_EMPTY_EXACT = {EXACT: {"$cond": [{"$eq": [f"${EXACT}", {}]}, "$$REMOVE", f"${EXACT}"]}}


def pick(document: Document, paths: Sequence[str]) -> Values:
    return tuple(
        document.get(EXACT, {}).get(path[len(IN_EXACT) :])
        if path.startswith(IN_EXACT)
        else document.get(path)
        for path in paths
    )


def identity(value: Any) -> Hashable:
    """Equal for two values that MongoDB finds equal."""
    if isinstance(value, tuple):
        return tuple(map(identity, value))
    if isinstance(value, bson.Decimal128):
        value = value.to_decimal()
    if isinstance(value, dict | list):
        return bson.encode({"": value}, codec_options=CODEC)
    return value if value == value else "NaN"


def distinct(values: Iterable[Values]) -> list[Values]:
    return list({identity(value): value for value in values}.values())


def equal_to(values: Mapping[str, Any]) -> Document:
    return {path: {"$eq": value} for path, value in values.items()}


def any_of(paths: Sequence[str], values: Sequence[Values]) -> Document:
    """Matches the documents that hold one of the values."""
    if len(values) == 1:
        return equal_to(dict(zip(paths, values[0], strict=True)))
    if len(paths) == 1:
        return {paths[0]: {"$in": [value[0] for value in values]}}
    return {"$or": [any_of(paths, [value]) for value in values]}


def by_id(documents: Sequence[Document]) -> Document:
    return any_of(["_id"], [(document["_id"],) for document in documents])


def both(one: Document, other: Document | None) -> Document:
    return {"$and": [one, other]} if other else one


def assignment_stages(assignments: Document) -> list[Document]:
    """An update pipeline. None in _exact removes the entry."""
    stage = {
        path: "$$REMOVE" if value is None and path.startswith(IN_EXACT) else {"$literal": value}
        for path, value in assignments.items()
    }
    touches_exact = any(path.startswith(IN_EXACT) for path in assignments)
    return [{"$set": stage}, *([{"$set": _DROP_EMPTY_EXACT}] if touches_exact else [])]


def assigned(document: Document, assignments: Document) -> Document:
    """A copy of the document, as the assignments would leave it."""
    result = document | {EXACT: dict(document.get(EXACT, {}))}
    for path, value in assignments.items():
        (result[EXACT] if path.startswith(IN_EXACT) else result)[path.removeprefix(IN_EXACT)] = (
            value
        )
    return result
