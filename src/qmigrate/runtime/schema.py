"""Reading a target's collections and indexes, and applying changes to them."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from pymongo.errors import OperationFailure

from qmigrate.plan.model import RESERVED_PREFIX, Plan
from qmigrate.runtime.changes import EXPIRE, Change, Found
from qmigrate.runtime.client import Database, Document, translate_error
from qmigrate.runtime.expiry import record_lifetime
from qmigrate.runtime.indexes import same_shape

UNAUTHORIZED = 13
_NO_COLLECTION, _NO_INDEX, _COLLECTION_EXISTS = 26, 27, 48
_DUPLICATES = {11000, 359}  # from a build, and from a conversion
_CONFLICTS = {85, 86}
_BAD_DEFINITION = {2, 9, 14, 67, 171, 197, 224}
_OVERLAP = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


def overlapped(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Each of these commands spends its time waiting: for the network, a disk or a majority."""
    pool = ThreadPoolExecutor(_OVERLAP)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def read_schema(db: Database, plan: Plan) -> dict[str, Found]:
    """The plan's collections that exist."""
    listed = db.list_collections(filter={"name": {"$in": list(plan.collections)}})
    options = {entry["name"]: entry.get("options", {}) for entry in listed}

    def describe(name: str) -> Found:
        own = options[name]
        level, action = own.get("validationLevel", "strict"), own.get("validationAction", "error")
        return Found(
            validator=own.get("validator", {}),
            enforced=(level, action) == ("strict", "error"),
            indexes=_indexes(db, name),
        )

    return dict(zip(options, overlapped(describe, options), strict=True))


def may_modify_collections(db: Database) -> bool:
    """Whether the role has collMod. The server checks that before it looks for the collection."""
    try:
        db.command("collMod", f"{RESERVED_PREFIX}_absent")
    except OperationFailure as error:
        return error.code != UNAUTHORIZED
    return True


def create_collection(db: Database, name: str, validator: Document) -> None:
    try:
        _run(db, {"create": name} | ({"validator": validator} if validator else {}))
    except OperationFailure as error:
        if error.code != _COLLECTION_EXISTS:
            raise
        listed = next(db.list_collections(filter={"name": name}))
        if validator and not listed["options"].get("validator"):  # a write, not a boot, made it
            _run(db, {"collMod": name, "validator": validator})


def drop_index(db: Database, collection: str, name: str) -> None:
    try:
        _run(db, {"dropIndexes": collection, "index": name})
    except OperationFailure as error:
        if error.code not in (_NO_COLLECTION, _NO_INDEX):
            raise


def refuse_new_duplicates(db: Database, change: Change) -> bool:
    """Start to make an index unique. False where it had to be rebuilt, which also finishes it."""
    try:
        _modify_index(db, change.collection, change.name, prepareUnique=True)
    except OperationFailure as error:
        if error.code != UNAUTHORIZED:
            raise
        _rebuild(db, change)
        return False
    return True


def apply_changes(db: Database, changes: list[Change], *, shorten: bool = False) -> None:
    """Apply the pending changes, and leave each one's outcome in its state."""
    by_collection: dict[str, list[Change]] = {}
    for change in changes:
        if change.state == "pending":
            by_collection.setdefault(change.collection, []).append(change)
    overlapped(lambda own: _apply_to_collection(db, own, shorten), by_collection.values())


def _apply_to_collection(db: Database, changes: list[Change], shorten: bool) -> None:
    builds = [change for change in changes if (change.kind, change.action) == ("index", "create")]
    for change in changes:
        if len(builds) > 1 and change is builds[0]:
            # One scan serves them all. One failure discards them all, and they go singly.
            with suppress(OperationFailure):
                _build(db, change.collection, [build.definition for build in builds])
                for build in builds:
                    build.state = "done"
        if change.state == "pending":
            try:
                _apply(db, change, shorten)
                change.state = "done"
            except OperationFailure as error:
                record_failure(change, error)


def _apply(db: Database, change: Change, shorten: bool) -> None:
    if change.kind == "collection":
        create_collection(db, change.collection, change.definition)
    elif change.kind == "validator":
        strict = {"validationLevel": "strict", "validationAction": "error"}
        _run(db, {"collMod": change.collection, "validator": change.definition} | strict)
    elif change.kind == "ttl":
        _apply_ttl(db, change, shorten)
    elif change.action == "create":
        _build(db, change.collection, [change.definition])
    elif change.action == "make plain":
        _rebuild(db, change)
    elif refuse_new_duplicates(db, change):
        try:
            _modify_index(db, change.collection, change.name, unique=True)
        except OperationFailure as error:
            if error.code in _DUPLICATES:
                _modify_index(db, change.collection, change.name, prepareUnique=False)
            raise


def _apply_ttl(db: Database, change: Change, shorten: bool) -> None:
    if change.action == "retire":
        drop_index(db, change.collection, change.name)
    elif change.definition:
        try:
            _build(db, change.collection, [change.definition | {EXPIRE: change.seconds}])
        except OperationFailure as error:
            if error.code not in _CONFLICTS:
                raise
            # Another boot may have set a longer lifetime since the indexes were listed.
            standing = _indexes(db, change.collection).get(change.name)
            if not standing or not same_shape(standing, change.definition):
                raise
            if shorten or standing.get(EXPIRE, -1) < change.seconds:
                _modify_index(db, change.collection, change.name, **{EXPIRE: change.seconds})
    record_lifetime(db, change.collection, change.name, change.seconds, shorten=shorten)


def record_failure(change: Change, error: OperationFailure) -> None:
    change.state = "conflict"
    if error.code == UNAUTHORIZED:
        change.state = "denied"
        needs = "readWrite" if change.action in ("create", "retire") else "collMod (in dbAdmin)"
        change.note = f"this needs {needs}. Run `qmigrate bootstrap` as a user who has it."
    elif error.code in _DUPLICATES:
        change.note = "documents repeat a value that it makes unique. Mend them, or the plan."
    elif error.code in _CONFLICTS:
        change.note = "it clashes with an existing index, which was left alone. Drop one of them."
    elif error.code in _BAD_DEFINITION:
        change.note = f"{translate_error(error)} Correct its definition in the plan."
    else:
        raise error


def _indexes(db: Database, name: str) -> dict[str, Document]:
    # Collection.list_indexes ignores the codec options, and so fails on some filters.
    listed = db.cursor_command({"listIndexes": name}, codec_options=db.codec_options)
    return {index["name"]: index for index in listed}


def _build(db: Database, collection: str, specs: list[Document]) -> None:
    _run(db, {"createIndexes": collection, "indexes": specs})


def _rebuild(db: Database, change: Change) -> None:
    drop_index(db, change.collection, change.name)
    _build(db, change.collection, [change.definition])


def _modify_index(db: Database, collection: str, name: str, **options: object) -> None:
    _run(db, {"collMod": collection, "index": {"name": name, **options}})


def _run(db: Database, command: Document) -> None:
    # Database.command applies neither the database's write concern nor its codec options.
    reply = db.command(
        command | {"writeConcern": db.write_concern.document}, codec_options=db.codec_options
    )
    if failure := reply.get("writeConcernError"):
        raise OperationFailure("no majority", failure["code"], failure)
