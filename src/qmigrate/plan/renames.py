"""Making a plan's rules follow a renamed field or collection, and naming those that cannot.

A rule names fields. Where a name is no field's but is still a column's, it means that column's
field, so a rename is one edit.
"""

from typing import Any, TypeVar

from msgspec.structs import replace

from qmigrate.plan.decoding import KeyPath, Mistakes, key_path
from qmigrate.plan.model import EXACT, LEASE, Collection, Column, Plan
from qmigrate.plan.names import usual_field_name
from qmigrate.plan.queue import Paused, Queue, State
from qmigrate.plan.rules import Owner, Reference
from qmigrate.plan.spelling import did_you_mean
from qmigrate.plan.values import Bson, Model

Part = TypeVar("Part", bound=Model)

_STATE_FIELDS = ("set", "clear", "now", "worker", "heartbeat", "deadline", "error", "compute")
# The parts of a queue, and which of their keys name fields.
_QUEUE_FIELDS = {
    "group": ("fields",),
    "attempts": ("field", "limit"),
    "timeout": ("field", "seconds"),
    "backoff": (),
}


def follow_renames(plan: Plan) -> Plan:
    resolver = _Resolver(plan)
    collections = {name: resolver.collection(name) for name in plan.collections}
    queues = {name: resolver.queue(name, queue) for name, queue in plan.queues.items()}
    if resolver.problems:
        raise Mistakes(*resolver.problems)
    return replace(plan, collections=collections, queues=queues)


class _Fields:
    """Resolves the names that one collection's rules use."""

    def __init__(self, plan: Plan, name: str, problems: dict[str, None]) -> None:
        self._name, self._problems = name, problems
        self._collection = collection = plan.collections.get(name, Collection())
        self._known = {*collection.fields(), *collection.owners}
        self._columns = {usual_field_name(each, plan.naming): each for each in collection.columns}
        self._columns |= {
            column.field: n for n, column in collection.columns.items() if column.field
        }
        self._columns |= {each: each for each in collection.columns}

    def field(self, path: str, place: KeyPath) -> str:
        head, dot, rest = path.partition(".")
        if head == EXACT and rest:
            return f"{EXACT}.{self.field(rest, place)}"
        if head in self._known or head in ("_id", LEASE) or not self._collection.columns:
            return path
        column = self._columns.get(head)
        if column is None:
            hint = did_you_mean(head, self._known) or " Add it to the collection's columns."
            self._problem(place, f'{self._name} has no field "{head}".{hint}')
        elif self._collection.columns[column].exclude:
            self._problem(place, f'it uses "{column}", which is excluded. Remove or edit it.')
        else:
            return self._collection.field_of(column) + dot + rest
        return path

    def part(self, part: Part, place: KeyPath, *keys: str) -> Part:
        """Resolves these keys, which hold names, and any filter or expression beside them."""
        changes = {key: self.names(getattr(part, key), (*place, key)) for key in keys}
        for key in ("where", "when", "compute"):
            if isinstance(held := getattr(part, key, None), Bson):
                walk = self.filter if key == "where" else self._expression
                changes[key] = Bson(walk(held.value, (*place, key)))
        return replace(part, **changes)

    def names(self, held: Any, place: KeyPath) -> Any:
        match held:
            case str():
                return self.field(held, place)
            case tuple():
                return tuple(self.names(each, place) for each in held)
            case dict():
                return {
                    self.field(name, place): (
                        Bson(self._expression(each.value, place))
                        if isinstance(each, Bson)
                        else each
                    )
                    for name, each in held.items()
                }
            case Model():
                return self.part(held, place, "field")
        return held

    def filter(self, where: Any, place: KeyPath) -> Any:
        if not isinstance(where, dict):
            self._problem(place, """write a filter, such as '{"status": "queued"}'.""")
            return {}
        resolved = {}
        for key, test in where.items():
            if key in ("$and", "$or", "$nor"):
                parts = test if test and isinstance(test, list) else [None]
                resolved[key] = [self.filter(part, place) for part in parts]
            elif key.startswith("$"):
                resolved[key] = self._expression(test, place) if key == "$expr" else test
            else:
                resolved[self.field(key, place)] = test
        if len(resolved) < len(where):
            self._problem(place, "it names one field in two ways. Use the field's own name.")
        return resolved

    def _expression(self, value: Any, place: KeyPath) -> Any:
        match value:
            case str() if value.startswith("$") and not value.startswith("$$"):
                return f"${self.field(value[1:], place)}"
            case list():
                return [self._expression(each, place) for each in value]
            case dict() if "$literal" not in value:
                return {key: self._expression(each, place) for key, each in value.items()}
        return value

    def _problem(self, place: KeyPath, text: str) -> None:
        self._problems[f"{key_path(*place)}: {text}"] = None


class _Resolver:
    def __init__(self, plan: Plan) -> None:
        self.problems: dict[str, None] = {}
        self._plan = plan
        self._fields = {name: _Fields(plan, name, self.problems) for name in plan.collections}
        self._by_table = {
            "_".join(filter(None, (collection.schema, collection.table))): name
            for name, collection in plan.collections.items()
            if collection.table
        }

    def collection(self, name: str) -> Collection:
        own, fields, place = self._plan.collections[name], self._fields[name], ("collections", name)
        return replace(
            own,
            shard_key=fields.names(own.shard_key, (*place, "shard_key")),
            columns={
                column: self._column(name, options, (*place, "columns", column))
                for column, options in own.columns.items()
            },
            indexes={
                rule: fields.part(index, (*place, "indexes", rule), "keys")
                for rule, index in own.indexes.items()
            },
            references={
                rule: self._reference(fields, reference, (*place, "references", rule))
                for rule, reference in own.references.items()
            },
            checks={
                rule: Bson(fields.filter(check.value, (*place, "checks", rule)))
                for rule, check in own.checks.items()
            },
            ttl={
                rule: fields.part(ttl, (*place, "ttl", rule), "field")
                for rule, ttl in own.ttl.items()
            },
            owners={
                field: self._owner(name, owner, (*place, "owners", field))
                for field, owner in own.owners.items()
            },
        )

    def queue(self, name: str, queue: Queue) -> Queue:
        place = ("queues", name)
        if not (collection := self._collection_name(queue.collection, (*place, "collection"))):
            return queue
        fields = self._fields[collection]
        changes: dict[str, Model] = {}
        for key in queue.__struct_fields__:
            part = getattr(queue, key)
            if isinstance(part, State):
                changes[key] = fields.part(part, (*place, key), *_STATE_FIELDS)
            elif key == "paused" and part:
                changes[key] = self._paused(fields, part, (*place, key))
            elif key in _QUEUE_FIELDS and part:
                changes[key] = fields.part(part, (*place, key), *_QUEUE_FIELDS[key])
        queue = fields.part(queue, place, "order", "due", "route")
        return replace(queue, collection=collection, **changes)

    def _column(self, name: str, column: Column, place: KeyPath) -> Column:
        if column.exclude or not (column.default and column.default.parent):
            return column
        parent = self._owner(name, column.default.parent, (*place, "default", "parent"))
        return replace(column, default=replace(column.default, parent=parent))

    def _paused(self, fields: _Fields, paused: Paused, place: KeyPath) -> Paused:
        if not (other := self._collection_name(paused.collection, (*place, "collection"))):
            return paused
        field = fields.field(paused.field, (*place, "field"))
        return replace(
            self._fields[other].part(paused, place, "key"), collection=other, field=field
        )

    def _reference(self, fields: _Fields, reference: Reference, place: KeyPath) -> Reference:
        if not (parent := self._collection_name(reference.to, (*place, "to"))):
            return reference
        reference = fields.part(reference, place, "fields", "clears")
        return replace(self._fields[parent].part(reference, place, "to_fields"), to=parent)

    def _owner(self, name: str, owner: Owner, place: KeyPath) -> Owner:
        for hop in owner.via:
            references = self._plan.collections[name].references
            if hop not in references:
                text = f'{name} has no reference "{hop}".{did_you_mean(hop, references)}'
                self.problems[f"{key_path(*place, 'via')}: {text}"] = None
                return owner
            if not (name := self._collection_name(references[hop].to, (*place, "via")) or ""):
                return owner
        return self._fields[name].part(owner, place, "field")

    def _collection_name(self, name: str, place: KeyPath) -> str | None:
        if name in self._plan.collections:
            return name
        if name not in self._by_table:
            hint = did_you_mean(name, self._plan.collections)
            self.problems[f'{key_path(*place)}: the plan has no collection "{name}".{hint}'] = None
        return self._by_table.get(name)
