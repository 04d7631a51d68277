"""Walking a delete without writing: to find what refuses it, and to count what it would remove."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

from qmigrate.runtime.client import Document
from qmigrate.runtime.links import BLOCKING, Link
from qmigrate.runtime.parents import Parents
from qmigrate.runtime.paths import Values, identity, pick
from qmigrate.runtime.rewrites import Rehearsal, assignments_for, still_referenced
from qmigrate.runtime.target import Target

Route: TypeAlias = tuple[Link, ...]  # the cascades from the deleted document down to another
_Visit: TypeAlias = tuple[str, Sequence[Document], Route]


class Deleted(Counter[str]):
    """Documents removed, by collection. `cleared` counts those that lost a reference instead."""

    def __init__(self, *counts: dict[str, int]) -> None:
        super().__init__(*counts)
        self.cleared: Counter[str] = Counter()

    def add(self, name: str, count: int, *, cleared: bool = False) -> None:
        if count:
            (self.cleared if cleared else self)[name] += count


def survey(target: Target, name: str, roots: Sequence[Document], *, count: bool) -> Deleted:
    """Raise if SQL would refuse. Without `count`, skip every branch that cannot refuse."""
    walk = _Survey(target, name, roots, count)
    stack = [walk.visit(name, roots, ())]  # not recursion: a chain of documents can be any length
    while stack:
        if step := next(stack[-1], None):
            stack.append(walk.visit(*step))
        else:
            stack.pop()
    return walk.counts


class _Survey:
    """A document that several routes reach is visited on the first, so none need be remembered."""

    def __init__(self, target: Target, name: str, roots: Sequence[Document], count: bool) -> None:
        self.counts = Deleted()
        self._target = target
        self._links = target.links
        self._counting = count
        self._roots = {(name, identity(root["_id"])) for root in roots}
        self._reach = target.links.below(name)
        self._parents = Parents(target)
        self._rehearsal = Rehearsal(target, lambda *row: self._route(*row) is not None)

    def visit(self, name: str, rows: Sequence[Document], route: Route) -> Iterator[_Visit]:
        self.counts.add(name, len(rows))
        for link in self._links.into(name):
            if not (keys := link.keys(rows)):
                continue
            if link.cascades:
                if self._counting or self._links.guarded(link.child):
                    yield from self._cascade(link, keys, (*route, link))
            elif self._links.may_refuse(link) or self._counting:
                self._check(link, keys, (*route, link))

    def _cascade(self, link: Link, keys: list[Values], route: Route) -> Iterator[_Visit]:
        one_way = len(self._ways_up(link.child)) == 1
        if one_way and not self._links.into(link.child):
            self.counts.add(link.child, self._count(link, keys))
            return
        for batch in self._target.children(link, keys):
            if one_way:
                rows = [row for row in batch if self._key(link.child, row) not in self._roots]
            else:
                routes = zip(batch, self._routes(link.child, batch), strict=True)
                rows = [row for row, first in routes if first == route]
            if rows:
                yield link.child, rows, route

    def _check(self, link: Link, keys: list[Values], route: Route) -> None:
        may_refuse = self._links.may_refuse(link)
        if not may_refuse and link.child not in self._reach:
            self.counts.add(link.child, self._count(link, keys), cleared=True)
            return
        for batch in self._target.children(link, keys):
            routes = self._routes(link.child, batch)
            self.counts.add(link.child, routes.count(None), cleared=True)
            # SQL acts level by level. A child that it has removed by then is in no one's way.
            deferred = link.rule.deferred and link.rule.on_delete == "no action"
            depth, ranks, _ = _moment(route)
            standing = _left_at((math.inf, []) if deferred else (depth, ranks), batch, routes)
            if link.rule.depth_first:
                standing = _left_depth_first(route, batch, routes)
            if standing and link.rule.on_delete in BLOCKING:
                raise still_referenced(link, link.rule.on_delete)
            if standing and may_refuse:
                values = assignments_for(self._target.fields(link.child), link)
                # A default's own parent is looked for a level later, unless it is the deleted one.
                later = _left_at((depth + 1, ranks), batch, routes)
                if identity(pick(values, link.child_paths)) in map(identity, keys):
                    later = standing
                self._rehearsal.rewrite(link, standing, values, lasting=later)

    def _routes(self, name: str, rows: Sequence[Document]) -> list[Route | None]:
        self._parents = Parents(self._target)  # a new one for each batch keeps memory level
        for link in self._ways_up(name):
            self._parents.load(link, link.targets(rows))
        return [self._route(name, row) for row in rows]

    def _route(self, name: str, row: Document) -> Route | None:
        """The first route by which the delete removes this document, if any does."""
        level: dict[Hashable, _Visit] = {self._key(name, row): (name, [row], ())}
        seen = set(level)
        while level:
            if arrived := [route for key, (_, _, route) in level.items() if key in self._roots]:
                return min(arrived, key=_moment)
            above: dict[Hashable, _Visit] = {}
            for own, (child,), route in level.values():
                for link in self._ways_up(own):
                    parent, longer = self._parents.of(link, child), (link, *route)
                    if parent is None or (key := self._key(link.parent, parent)) in seen:
                        continue
                    if key not in above or _moment(longer) < _moment(above[key][2]):
                        above[key] = (link.parent, [parent], longer)
            seen.update(above)
            level = above
        return None

    def _ways_up(self, name: str) -> list[Link]:
        links = self._links.out_of(name)
        return [link for link in links if link.cascades and link.parent in self._reach]

    def _count(self, link: Link, keys: list[Values]) -> int:
        children = self._target.db[link.child]
        return children.count_documents(link.children(keys), collation=link.collation)

    @staticmethod
    def _key(name: str, row: Document) -> Hashable:
        return name, identity(row["_id"])


def _left_at(
    moment: tuple[float, list[int]], rows: Sequence[Document], routes: Sequence[Route | None]
) -> list[Document]:
    pairs = zip(rows, routes, strict=True)
    return [row for row, route in pairs if route is None or _moment(route)[:2] > moment]


def _left_depth_first(
    blocking: Route, rows: Sequence[Document], routes: Sequence[Route | None]
) -> list[Document]:
    """Below the first level, what InnoDB has removed depends on row order, so none counts."""
    pairs = zip(rows, routes, strict=True)
    return [row for row, way in pairs if not way or way[0].rule.rank >= blocking[0].rule.rank]


def _moment(route: Route) -> tuple[int, list[int], list[int]]:
    """When SQL takes the route's last step. The third part only breaks ties."""
    return len(route), [link.rule.rank for link in route], [link.number for link in route]
