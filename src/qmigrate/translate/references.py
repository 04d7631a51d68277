"""Foreign keys, and the indexes that make following them quick."""

from collections.abc import Mapping

from qmigrate.catalog.rules import ForeignKey
from qmigrate.plan.model import NO_FIELD, Collection
from qmigrate.plan.rules import Index, Reference
from qmigrate.translate.carried import Carried, Piece, carried, with_caveats
from qmigrate.translate.finding import Verdict
from qmigrate.translate.sql import Untranslatable
from qmigrate.translate.terms import Scope

Parents = Mapping[tuple[str, str], tuple[str, Scope]]  # collections, by schema and table


def carry_reference(scope: Scope, key: ForeignKey, parents: Parents) -> Carried:
    try:
        reference, caveats = _translate(scope, key, parents)
    except Untranslatable as reason:
        detail = (
            f"Not carried, because {reason}. The application must check it, and do what ON DELETE "
            f"{key.on_delete.upper()} did."
        )
        return carried(scope, "reference", key.name, Verdict.NEEDS_YOU, detail)
    detail = (
        f"{', '.join(reference.fields)} refers to {reference.to}: on delete {key.on_delete}, "
        f"on update {key.on_update}."
    )
    parent_key = parents[key.to_schema, key.to_table][1].table.key
    if key.on_update not in ("no action", "restrict") and set(key.to_columns) & set(parent_key):
        caveats.append(
            "A key cannot change in MongoDB, so `update` refuses to change the parent's."
        )
    verdict, detail = with_caveats(Verdict.RUNTIME, detail, caveats)
    piece = Piece("references", key.name, reference)
    return carried(scope, "reference", key.name, verdict, detail, piece)


def lookup_index(
    collection: Collection, fields: tuple[str, ...], ignore_case: bool
) -> Index | None:
    """The index for finding documents by these fields, unless the collection has one."""
    if "_id" in fields and not ignore_case:
        return None
    for index in collection.indexes.values():
        leading = set(list(index.keys)[: len(fields)])
        alike = index.ignore_case == ignore_case and not index.ignore_accents
        if leading == set(fields) and not index.where and alike:
            return None
    columns = collection.fields()
    lists = [f for f in fields if f in columns and columns[f].stored_type in ("array", "json")]
    keys = [field for field in fields if field not in lists[1:]]
    keys += [NO_FIELD] if keys == ["_id"] else []
    return Index(keys=dict.fromkeys(keys, 1), ignore_case=ignore_case)


def _translate(scope: Scope, key: ForeignKey, parents: Parents) -> tuple[Reference, list[str]]:
    if key.period:
        raise Untranslatable("it matches by PERIOD, and references match only equal values")
    if key.partition:
        raise Untranslatable("only some of the table's partitions have it")
    if (key.to_schema, key.to_table) not in parents:
        parent_name = scope.catalog.short_name(key.to_schema, key.to_table)
        raise Untranslatable(f"{parent_name} is a single partition, or a table that does not move")
    name, parent = parents[key.to_schema, key.to_table]
    pairs = list(
        zip(map(scope.column, key.columns), map(parent.column, key.to_columns), strict=True)
    )
    for ours, theirs in pairs:
        a, b = ours.type, theirs.type
        if (a.padded or b.padded) and (a.padded, a.length) != (b.padded, b.length):
            raise Untranslatable(f"{ours.name} and {theirs.name} are padded to different lengths")
        kinds = {a.kind, b.kind}
        if len(kinds) > 1 and kinds & {"float32", "float64"} and "numeric" in kinds:
            raise Untranslatable(f"{ours.name} and {theirs.name} hold fractions differently")
    folded = any(theirs.type.ignore_case or not theirs.bytewise_equal for _, theirs in pairs)
    # One delete can then both remove a child and be refused for it, so the order decides.
    doomed = any(
        each.on_delete == "cascade" or each.to_table == scope.table.name
        for each in scope.table.foreign_keys
    )
    depth_first = scope.catalog.dialect == "mysql" and key.on_delete == "restrict" and doomed
    reference = Reference(
        fields=tuple(map(scope.field, key.columns)),
        to=name,
        to_fields=tuple(map(parent.field, key.to_columns)),
        on_delete=key.on_delete,
        on_update=key.on_update,
        clears=tuple(map(scope.field, key.clears)),
        match_full=key.match_full,
        deferred=key.deferred and key.on_delete == "no action",
        depth_first=depth_first,
        rank=scope.catalog.reference_ranks.get(key.created, 0),
        ignore_case=folded,
    )
    caveats = {
        "It was deferrable, and is now checked at once: insert parents first.": key.deferrable,
        "It is NOT VALID, so orphans may exist: `verify --data` finds them.": not key.valid,
        "Text is matched by MongoDB's case-insensitive collation.": folded,
        "If a delete also cascades to the child, it may refuse where InnoDB did not.": depth_first,
    }
    return reference, [text for text, applies in caveats.items() if applies]
