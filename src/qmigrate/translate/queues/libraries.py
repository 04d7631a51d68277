"""Finding queue libraries in a catalog, and applying their presets."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Table
from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.queue import Queue
from qmigrate.plan.rules import Default, Owner, Reference
from qmigrate.plan.values import Bson
from qmigrate.translate.queues.preset_file import Inherited, Link, Preset, presets
from qmigrate.translate.queues.renaming import Rename, renamed, renamed_bson


@dataclass(frozen=True)
class Installation:
    preset: Preset  # where the release is unknown, any of the library's
    jobs: Table
    known: bool

    @property
    def prefix(self) -> str:
        return self.jobs.name.removesuffix(self.preset.jobs)

    @property
    def tables(self) -> set[str]:
        preset = self.preset
        return {
            self.prefix + name for name in f"{preset.jobs} {preset.beside} {preset.tables}".split()
        }

    def collection(self, table: str, catalog: Catalog, plan: Plan) -> str | None:
        wanted = (self.jobs.schema, self.prefix + table)
        return next(
            (
                name
                for name, collection in plan.collections.items()
                if (collection.schema or catalog.default_schema, collection.table) == wanted
            ),
            None,
        )


def installations(catalog: Catalog) -> Iterator[Installation]:
    everything = {(each.schema, each.name) for each in catalog.tables}
    everything |= {(each.schema, each.name) for each in catalog.objects}
    for table in catalog.tables:
        columns = {column.name for column in table.columns}
        matches = []
        for preset in presets():
            prefix = table.name.removesuffix(preset.jobs)
            if prefix == table.name or not columns >= {*preset.signature.split()}:
                continue
            beside, functions = (
                {(table.schema, prefix + name) for name in names.split()} <= everything
                for names in (preset.beside, preset.functions)
            )
            known = functions and columns == {*preset.columns.split()}
            if known or beside:
                matches.append(Installation(preset, table, known))
        if matches:
            yield max(matches, key=lambda match: match.known)


def with_preset(catalog: Catalog, plan: Plan, found: Installation) -> Plan:
    collections = dict(plan.collections)
    for link in found.preset.references:
        child, parent = (found.collection(name, catalog, plan) for name in (link.table, link.to))
        if child and parent:
            collections[child] = linked(collections[child], link, parent)
    queues = dict(plan.queues)
    if name := found.collection(found.preset.jobs, catalog, plan):
        queues[name] = _queue(catalog, plan, found, name)
        if inherited := found.preset.inherited:
            collections[name] = _inheriting(collections[name], inherited, plan)
    return replace(plan, collections=collections, queues=queues)


def _queue(catalog: Catalog, plan: Plan, found: Installation, name: str) -> Queue:
    own = _fields_of(plan.collections[name])
    queue = replace(renamed(found.preset.queue, own), collection=name, paused=None)
    paused = found.preset.queue.paused
    if paused and (other := found.collection(paused.collection, catalog, plan)):
        theirs = _fields_of(plan.collections[other])
        where = Bson(renamed_bson(paused.where.value, theirs))
        paused = replace(
            paused, field=own(paused.field), collection=other, key=theirs(paused.key), where=where
        )
        return replace(queue, paused=paused)
    return queue


def _inheriting(jobs: Collection, inherited: Inherited, plan: Plan) -> Collection:
    columns = dict(jobs.columns)
    for name, reference in jobs.references.items():
        if reference.fields == (jobs.field_of(inherited.via),):
            for column in inherited.columns.split():
                field = plan.collections[reference.to].field_of(column)
                own = columns[column].default or Default()
                default = replace(own, parent=Owner(via=(name,), field=field))
                columns[column] = replace(columns[column], default=default)
    return replace(jobs, columns=columns)


def _fields_of(collection: Collection) -> Rename:
    return lambda name: collection.field_of(name) if name in collection.columns else name


def linked(child: Collection, link: Link, parent: str) -> Collection:
    fields = (child.field_of(link.column),)
    declared = (name for name, each in child.references.items() if each.fields == fields)
    name = next(declared, f"{child.table}_{link.column}_fkey")
    reference = child.references.get(name, Reference(fields=fields, to=parent))
    references = child.references | {name: replace(reference, on_delete=link.on_delete)}
    return replace(child, references=references)
