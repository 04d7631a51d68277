"""A plan as commented TOML: one line for each column and rule, so that diffs are small."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeAlias

import msgspec

from qmigrate.plan.decoding import UNSEEN, KeyPath, toml_key, toml_string
from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.retention import finished_filter
from qmigrate.plan.rules import Default
from qmigrate.plan.values import Bson, Model

Comments: TypeAlias = Mapping[KeyPath, list[str]]  # lines to put above a key

_HEADER = """\
# The plan for moving to MongoDB, and the application's schema from then on. Edit it and commit it.
# `qmigrate plan` never overwrites your edits. With --check it compares this with the source.
#
# A column takes these options:
#   field = "newName"      store it under another name; the rules below follow by themselves
#   exclude = true         leave it behind
#   as = "string"          or "milliseconds", "date" (epoch seconds), "date from milliseconds"
#   zone = "Europe/Paris"  the zone of a timestamp that has none; otherwise UTC
#   exact = false          drop the microseconds that a BSON date cannot hold
# A collection takes  rows = "SQL condition"  to move only some of its rows.
# Uncomment its shard_key to spread it over a sharded cluster; one is offered only where it is safe.
# Filters are MongoDB's, as Extended JSON in quotes.
"""
_SECTIONS = ("columns", "owners", "references", "indexes", "checks", "ttl")


def plan_to_toml(plan: Plan, comments: Comments | None = None) -> str:
    return "\n".join(_lines(plan, comments or {})) + "\n"


def toml_line(key: str, value: Any) -> str:
    return f"{toml_key(key)} = {_value(value)}"


def _lines(plan: Plan, comments: Comments) -> Iterator[str]:
    def above(*path: str) -> list[str]:
        return [f"# {UNSEEN.sub(' ', line)}".rstrip() for line in comments.get(path, ())]

    def table(path: tuple[str, ...], members: Mapping[str, Any]) -> Iterator[str]:
        yield from ("", *above(*path), f"[{'.'.join(map(toml_key, path))}]")
        for key, value in members.items():
            yield from (*above(*path, key), toml_line(key, value))

    yield _HEADER
    yield toml_line("version", plan.version)
    if plan.naming != "keep":
        yield toml_line("naming", plan.naming)
    yield "\n# Findings that need you stop `qmigrate cutover` until listed here.\naccept = ["
    yield from (f"    {_value(name)}," for name in plan.accept)
    yield from (f"    {line}" for line in above("accept"))
    yield "]"
    if selection := _members(plan.source):
        yield from table(("source",), selection)
    for name, collection in plan.collections.items():
        members = _members(_without_implied_filters(plan, name, collection))
        sections = {section: members.pop(section, {}) for section in _SECTIONS}
        yield ""
        yield from table(("collections", name), members)
        if "shard_key" not in members:
            yield from above("collections", name, "shard_key")
        for section, rules in sections.items():
            if rules:
                yield from table(("collections", name, section), rules)
            elif remarks := above("collections", name, section):
                yield from ("", *remarks)
    for name, queue in plan.queues.items():
        yield ""
        yield from table(("queues", name), _members(queue))
    if plan.counters:
        yield "\n\n# Each continues from its sequence. Its position is kept in the target."
        yield from list(table(("counters",), plan.counters))[1:]


def _without_implied_filters(plan: Plan, name: str, collection: Collection) -> Collection:
    """Loading adds the filter on finished jobs again, from the queue as it is described then."""
    implied = Bson(finished_filter(plan, name)) if collection.ttl else None
    rules = {
        rule: msgspec.structs.replace(ttl, where=None) if ttl.where == implied else ttl
        for rule, ttl in collection.ttl.items()
    }
    return msgspec.structs.replace(collection, ttl=rules)


def _members(part: Model) -> dict[str, Any]:
    """Those that differ from their defaults."""
    return {
        key: value
        for name, key, default in _fields(type(part))
        if (value := getattr(part, name)) != default
    }


@cache
def _fields(kind: type[Model]) -> list[tuple[str, str, Any]]:
    return [
        (f.name, f.encode_name, f.default_factory() if callable(f.default_factory) else f.default)
        for f in msgspec.structs.fields(kind)
    ]


def _value(value: Any) -> str:
    match value:
        case Default(value=Bson(value=str() | bool() | int() as constant)):
            return _value(constant)
        case Model():
            return _value(_members(value))
        case Bson():
            return _value(str(value))
        case dict():
            pairs = ", ".join(toml_line(key, each) for key, each in value.items())
            return f"{{ {pairs} }}" if pairs else "{}"
        case tuple():
            return f"[{', '.join(map(_value, value))}]"
        case str():
            return toml_string(value)
    return str(value).lower()  # numbers and booleans
