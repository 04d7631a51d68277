"""The plan's references as a graph, and the owner copies that follow it. Pure."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.rules import Action, Reference
from qmigrate.runtime.client import Document
from qmigrate.runtime.indexes import IGNORE_CASE
from qmigrate.runtime.paths import IN_EXACT, Values, any_of, distinct, identity, pick

BLOCKING: tuple[Action, ...] = ("restrict", "no action")


@dataclass(frozen=True, eq=False)
class Link:
    """A reference. Its paths are its fields, then the remainders of those that are timestamps."""

    name: str
    number: int
    child: str
    rule: Reference
    child_paths: tuple[str, ...]
    parent_paths: tuple[str, ...]

    @property
    def parent(self) -> str:
        return self.rule.to

    @property
    def cascades(self) -> bool:
        return self.rule.on_delete == "cascade"

    @property
    def collation(self) -> Document | None:
        return IGNORE_CASE if self.rule.ignore_case else None

    def is_whole(self, value: Values) -> bool:
        """A value with a NULL in it refers to nothing."""
        return None not in value[: len(self.rule.fields)]

    def keys(self, parents: Iterable[Document]) -> list[Values]:
        """The values by which children refer to these documents."""
        values = (pick(parent, self.parent_paths) for parent in parents)
        return [value for value in values if self.is_whole(value)]

    def targets(self, children: Iterable[Document]) -> list[Values]:
        """The different values that these documents hold."""
        return distinct(pick(child, self.child_paths) for child in children)

    def children(self, values: Sequence[Values]) -> Document:
        return any_of(self.child_paths, values)

    def folded(self, value: Values) -> Hashable:
        """Equal for two values that name the same parent."""
        if self.rule.ignore_case:
            value = tuple(part.lower() if isinstance(part, str) else part for part in value)
        return identity(value)

    def moved(self, before: Document, after: Document) -> bool:
        """Whether a parent's change leaves its children pointing at the old value."""
        old, new = pick(before, self.parent_paths), pick(after, self.parent_paths)
        return self.is_whole(old) and self.folded(old) != self.folded(new)

    def __str__(self) -> str:
        return f"{self.child}.{'+'.join(self.rule.fields)} (reference {self.name})"


@dataclass(frozen=True, eq=False)
class OwnerCopy:
    """`field`, in the child of the first hop, copies `source`, in the parent of the last."""

    field: str
    hops: tuple[Link, ...]
    source: str

    def levels(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each collection on the way up, with the paths in it that decide the copy."""
        below = [(hop.child, hop.child_paths) for hop in self.hops]
        return [*below, (self.hops[-1].parent, (self.source,))]


class Links:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._out: dict[str, list[Link]] = {name: [] for name in plan.collections}
        self._in: dict[str, list[Link]] = {name: [] for name in plan.collections}
        rules = [
            (child, name, rule)
            for child, collection in plan.collections.items()
            for name, rule in collection.references.items()
        ]
        for number, (child, name, rule) in enumerate(rules):
            link = Link(name, number, child, rule, *_paths(plan.collections[child], rule))
            self._out[child].append(link)
            self._in[rule.to].append(link)
        self.copies = [
            OwnerCopy(field, self._hops(name, owner.via), owner.field)
            for name, collection in plan.collections.items()
            for field, owner in collection.owners.items()
        ]
        self._inherited = [
            OwnerCopy(field, self._hops(name, parent.via), parent.field)
            for name, collection in plan.collections.items()
            for field, column in collection.fields().items()
            if (parent := column.default and column.default.parent)
        ]
        self.below = cache(self._below)
        self.above = cache(self._above)
        self.tracked = cache(self._tracked)
        self.may_refuse = cache(self._may_refuse)
        self.guarded = cache(self._guarded)

    def out_of(self, name: str) -> list[Link]:
        return self._out[name]

    def into(self, name: str) -> list[Link]:
        return self._in[name]

    def copies_in(self, name: str) -> list[OwnerCopy]:
        return [copy for copy in self.copies if copy.hops[0].child == name]

    def inherited_by(self, name: str) -> list[OwnerCopy]:
        """Defaults that come from an ancestor. Unlike owner copies, they are set only once."""
        return [copy for copy in self._inherited if copy.hops[0].child == name]

    def spreads(self, name: str, paths: Iterable[str], *, from_level: int = 0) -> bool:
        """Whether a change to these paths calls for further writes."""
        watched = [link.parent_paths for link in self.into(name)]
        for copy in self.copies:
            watched += [own for level, own in copy.levels()[from_level:] if level == name]
        return not set(paths).isdisjoint(path for own in watched for path in own)

    def _below(self, name: str) -> set[str]:
        """The collections from which deleting here can remove documents, itself included."""
        return _closure([name], lambda n: (link.child for link in self.into(n) if link.cascades))

    def _above(self, name: str) -> set[str]:
        """The collections where a delete can take a document here, or one of its parents."""
        start = [name, *(link.parent for link in self.out_of(name))]
        return _closure(start, lambda n: (link.parent for link in self.out_of(n) if link.cascades))

    def _tracked(self, name: str) -> list[str]:
        """The paths that references and owners read."""
        paths = ["_id"]
        paths += [path for link in self.into(name) for path in link.parent_paths]
        paths += [path for link in self.out_of(name) for path in link.child_paths]
        copies = [*self.copies, *self._inherited]
        paths += [copy.source for copy in copies if copy.hops[-1].parent == name]
        return list(dict.fromkeys(paths))

    def _may_refuse(self, link: Link) -> bool:
        """Whether a child can stop its parent's delete. A plain SET NULL never does."""
        if link.rule.on_delete != "set null":
            return not link.cascades
        child, fields = self._plan.collections[link.child], set(link.rule.fields)
        others = [other.rule.fields for other in self.out_of(link.child) if other is not link]
        others += [other.rule.to_fields for other in self.into(link.child)]
        others += [tuple(index.keys) for index in child.indexes.values() if index.unique]
        return (
            bool(link.rule.clears)
            or any(column.required for field, column in child.fields().items() if field in fields)
            or any(field in str(check) for check in child.checks.values() for field in fields)
            or any(fields.intersection(other) for other in others)
        )

    def _guarded(self, name: str) -> bool:
        """Whether anything, at any depth, can stop a delete here."""
        return any(self.may_refuse(link) for own in self.below(name) for link in self.into(own))

    def _hops(self, name: str, via: Sequence[str]) -> tuple[Link, ...]:
        hops = []
        for rule in via:
            hops.append(next(link for link in self.out_of(name) if link.name == rule))
            name = hops[-1].parent
        return tuple(hops)


def _paths(child: Collection, rule: Reference) -> tuple[tuple[str, ...], tuple[str, ...]]:
    dates = {field for field, column in child.fields().items() if column.stored_type == "date"}
    timed = [position for position, field in enumerate(rule.fields) if field in dates]
    own, parents = (
        (*fields, *(IN_EXACT + fields[position] for position in timed))
        for fields in (rule.fields, rule.to_fields)
    )
    return own, parents


def _closure(start: list[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    seen = set(start)
    while start:
        new = set(neighbours(start.pop())) - seen
        seen |= new
        start += new
    return seen
