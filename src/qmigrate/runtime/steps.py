"""The commands of a cascade, as plain data. `explain` prints them."""

from collections.abc import Iterator, Sequence

from qmigrate.plan.model import Plan
from qmigrate.runtime.client import Document
from qmigrate.runtime.fields import Fields
from qmigrate.runtime.intents import INTENTS, Intent, IntentState
from qmigrate.runtime.links import BLOCKING, Link, Links
from qmigrate.runtime.paths import (
    Values,
    any_of,
    assignment_stages,
    both,
    by_id,
    distinct,
    equal_to,
    pick,
)
from qmigrate.runtime.rewrites import assignments_for


def not_yet(link: Link, keys: Sequence[Values], values: Document | None) -> Document:
    """The children that have yet to be removed, or to take the values."""
    return both(link.children(keys), {"$nor": [equal_to(values)]} if values else None)


def unchanged(links: Links, name: str, rows: Sequence[Document]) -> Document:
    """These documents, while they hold the values by which their children will be found."""
    where = by_id(rows)
    for path in dict.fromkeys(path for link in links.into(name) for path in link.parent_paths):
        if path != "_id":
            where |= any_of([path], distinct(pick(row, [path]) for row in rows))
    return where


def cascade_commands(plan: Plan, name: str) -> list[tuple[str, Document]]:
    """The steps of deleting one document. "<users._id>" stands for that field's value.

    The runtime repeats a collection's steps for each batch of its documents, to any depth.
    """
    links = Links(plan)
    root = [_row(links, name)]
    remove = (
        f"remove the document from {name}",
        _delete(name, unchanged(links, name, root), limit=1),
    )
    if not links.into(name):
        return [remove]
    steps = [_find(f"read the document from {name}", links, name, by_id(root))]
    if links.guarded(name):
        steps.append(_record(links, name, "checking"))
        steps += _checks(links, name, {name})
        commit = {"q": _intent(name) | {"state": "checking"}, "u": {"$set": {"state": "committed"}}}
        description = "commit the intent; if it is gone, start again"
        steps.append((description, {"update": INTENTS, "updates": [commit]}))
    else:
        steps.append(_record(links, name, "committed"))
    return [*steps, remove, *_follow(plan, links, name, {name})]


def _checks(links: Links, name: str, seen: set[str]) -> Iterator[tuple[str, Document]]:
    for link in links.into(name):
        where = link.children(link.keys([_row(links, name)]))
        if links.may_refuse(link):
            description = f"look for {link}, which may refuse the delete"
            yield _find(description, links, link.child, where, link)
        elif link.cascades and links.guarded(link.child):
            yield _find(f"read {link}, to check below", links, link.child, where, link)
            if link.child not in seen:
                seen.add(link.child)
                yield from _checks(links, link.child, seen)


def _follow(plan: Plan, links: Links, name: str, seen: set[str]) -> Iterator[tuple[str, Document]]:
    for link in links.into(name):
        keys, child = link.keys([_row(links, name)]), link.child
        if link.rule.on_delete in BLOCKING:
            continue
        if not link.cascades:
            values = assignments_for(Fields(child, plan.collections[child]), link)
            update = {
                "q": not_yet(link, keys, values),
                "u": assignment_stages(values),
                "multi": True,
            }
            yield (
                f"{link.rule.on_delete} on {link}",
                {"update": child, "updates": [update | _collation(link)]},
            )
        elif not links.into(child):
            yield f"remove {link}", _delete(child, not_yet(link, keys, None), link=link)
        else:
            yield _find(f"read a batch of {link}", links, child, not_yet(link, keys, None), link)
            yield _record(links, child, "removing")
            unmoved = both(unchanged(links, child, [_row(links, child)]), link.children(keys))
            yield f"remove that batch from {child}", _delete(child, unmoved)
            if child not in seen:
                seen.add(child)
                yield from _follow(plan, links, child, seen)
    yield f"drop the intent for {name}", _delete(INTENTS, _intent(name), limit=1)


def _row(links: Links, name: str) -> Document:
    return {path: f"<{name}.{path}>" for path in links.tracked(name) if "." not in path}


def _intent(name: str) -> Document:
    return {"_id": f"<intent for {name}>"}


def _record(links: Links, name: str, state: IntentState) -> tuple[str, Document]:
    stages = Intent(name, state, [_row(links, name)]).stages("<run>")
    update = {"q": _intent(name), "u": stages, "upsert": True}
    return f"record an intent for {name}, as {state}", {"update": INTENTS, "updates": [update]}


def _find(
    description: str, links: Links, name: str, where: Document, link: Link | None = None
) -> tuple[str, Document]:
    projection = dict.fromkeys(links.tracked(name), 1)
    return description, {"find": name, "filter": where, "projection": projection} | _collation(link)


def _delete(name: str, where: Document, *, limit: int = 0, link: Link | None = None) -> Document:
    return {"delete": name, "deletes": [{"q": where, "limit": limit} | _collation(link)]}


def _collation(link: Link | None) -> Document:
    return {"collation": link.collation} if link and link.collation else {}
