"""What SET NULL, SET DEFAULT and ON UPDATE assign to children, and whether SQL would allow it."""

from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, datetime

from qmigrate.plan.rules import Index
from qmigrate.runtime.client import Document
from qmigrate.runtime.fields import Fields
from qmigrate.runtime.indexes import collation_of
from qmigrate.runtime.links import BLOCKING, Link
from qmigrate.runtime.parents import Parents, missing_parent
from qmigrate.runtime.paths import (
    any_of,
    assigned,
    assignment_stages,
    both,
    by_id,
    identity,
    pick,
)
from qmigrate.runtime.refusals import Invalid, StillReferenced, duplicate
from qmigrate.runtime.target import Target


def assignments_for(child: Fields, link: Link, updated: Document | None = None) -> Document:
    """For the children of a deleted parent, or of the `updated` one."""
    action = link.rule.on_update if updated else link.rule.on_delete
    if updated and action == "cascade":
        return dict(zip(link.child_paths, pick(updated, link.parent_paths), strict=True))
    fields = link.rule.fields if updated else link.rule.clears or link.rule.fields
    now = datetime.now(UTC)
    defaults = {field: child.default(field, now) for field in fields if action == "set default"}
    given = {field: value for field, value in defaults.items() if value is not None}
    nulls = {path: None for path in link.child_paths if path.rpartition(".")[2] in fields}
    return nulls | child.assignments(given)


def still_referenced(link: Link, action: str) -> StillReferenced:
    return StillReferenced(
        f"{link} still refers to a document of {link.parent}, and its rule is {action.upper()}. "
        f"Delete or move those {link.child} first.",
        reference=link.name,
    )


def immutable_key(name: str) -> Invalid:
    return Invalid(
        f"{name}: the key cannot change, since it is the document's _id. "
        "Insert a new document and delete the old one."
    )


class Rehearsal:
    """Raises what the server or a reference would, before anything is written."""

    def __init__(
        self, target: Target, is_gone: Callable[[str, Document], bool] = lambda *_: False
    ) -> None:
        self._target = target
        self._is_gone = is_gone
        self._seen: set[Hashable] = set()

    def change(self, name: str, before: Document, after: Document) -> None:
        """Check the ON UPDATE actions that one document's change sets off."""
        for link in self._target.links.into(name):
            if not link.moved(before, after):
                continue
            keys = link.keys([before])
            if not self._first_time(link, keys[0]):
                continue
            for batch in self._target.children(link, keys):
                rows = [row for row in batch if not self._is_gone(link.child, row)]
                if link.child == name:  # the document may be its own child
                    rows = [after if row["_id"] == after["_id"] else row for row in rows]
                    old = link.folded(keys[0])
                    rows = [row for row in rows if link.folded(pick(row, link.child_paths)) == old]
                if rows and link.rule.on_update in BLOCKING:
                    raise still_referenced(link, link.rule.on_update)
                if rows:
                    values = assignments_for(self._target.fields(link.child), link, after)
                    self.rewrite(link, rows, values, (before, after))

    def rewrite(
        self,
        link: Link,
        rows: Sequence[Document],
        values: Document,
        change: tuple[Document, Document] | None = None,
        lasting: Sequence[Document] | None = None,
    ) -> None:
        """Check that these children can take the values. Only `lasting` ones need parents."""
        fields = self._target.fields(link.child)
        for path, value in values.items():
            fields.convert(path, value)
            if path in fields.key and any(identity(row[path]) != identity(value) for row in rows):
                raise immutable_key(link.child)
        after = [assigned(row, values) for row in rows]
        referring = after if lasting is None else [assigned(row, values) for row in lasting]
        for other in self._target.links.out_of(link.child):
            if not values.keys().isdisjoint(other.child_paths):
                self._check_parents(
                    other, referring, change if other.parent == link.parent else None
                )
        changed = [{"$match": by_id(rows)}, *assignment_stages(values)]
        for rule, check in fields.collection.checks.items():
            failing = [*changed, {"$match": {"$nor": [check.value]}}, {"$limit": 1}]
            if self._target.db[link.child].aggregate(failing).to_list():
                raise Invalid(f"{link.child}: check {rule} would fail once {link} is changed.")
        for index in fields.collection.indexes.values():
            if index.unique:
                self._check_unique(link.child, index, changed, values)
        for old, new in zip(rows, after, strict=True):
            self.change(link.child, old, new)

    def _check_parents(
        self, link: Link, rows: list[Document], change: tuple[Document, Document] | None
    ) -> None:
        if change and link.moved(*change):
            old, new = (link.folded(pick(side, link.parent_paths)) for side in change)
            held = [link.folded(pick(row, link.child_paths)) for row in rows]
            if old in held:
                raise missing_parent(link)
            rows = [
                row
                for row, value in zip(rows, held, strict=True)
                if value != new or not link.keys([change[1]])
            ]
        parents = Parents(self._target)
        parents.require(link, rows)
        for parent in parents.load(link, link.targets(rows)):
            if parent and self._is_gone(link.parent, parent):
                raise missing_parent(link)

    def _check_unique(
        self, name: str, index: Index, changed: list[Document], values: Document
    ) -> None:
        if not any(path in index.keys or path in str(index.where) for path in values):
            return
        paths, where = list(index.keys), index.where.value if index.where else {}
        collection, collation = self._target.db[name], collation_of(index)
        for row in collection.aggregate([*changed, {"$match": where}], collation=collation):
            value = pick(row, paths)
            others = both(any_of(paths, [value]), {"_id": {"$ne": row["_id"]}})
            rival = collection.find_one(both(others, where), collation=collation)
            if not self._first_time(id(index), value) or (rival and not self._is_gone(name, rival)):
                raise duplicate(name, paths)

    def _first_time(self, kind: Hashable, value: object) -> bool:
        key = (kind, identity(value))
        new = key not in self._seen
        self._seen.add(key)
        return new
