"""The rules that SQL kept, in MongoDB's terms. Every name here is a field's, not a column's."""

from typing import Literal

from qmigrate.plan.values import Bson, Model

Action = Literal["cascade", "set null", "set default", "restrict", "no action"]


class Owner(Model, frozen=True, kw_only=True):
    """A field that holds a copy of an ancestor's field."""

    via: tuple[str, ...]  # reference names, one for each hop, starting at this collection
    field: str  # in the last hop's parent


class Default(Model, frozen=True, kw_only=True):
    """What `insert` gives a field that the caller left out. One of value, generate and counter."""

    value: Bson | None = None
    generate: Literal["now", "today", "uuid"] | None = None
    plus_seconds: float = 0  # added to "now" and "today"
    counter: str | None = None  # a key of Plan.counters
    parent: Owner | None = None  # an ancestor's field, which comes first unless it is NULL


class Counter(Model, frozen=True, kw_only=True):
    """A sequence. Its position lives in the target, not in the plan."""

    start: int = 1
    step: int = 1
    overtakes: bool = False  # an insert's own value moves it past that, as with AUTO_INCREMENT


class Index(Model, frozen=True, kw_only=True):
    """An index, exactly as MongoDB builds it. Distinct NULLs are already part of `where`."""

    keys: dict[str, Literal[1, -1]]
    unique: bool = False
    where: Bson | None = None
    ignore_case: bool = False
    ignore_accents: bool = False  # and case


class Reference(Model, frozen=True, kw_only=True):
    """A foreign key, held by the child."""

    fields: tuple[str, ...]
    to: str  # the parent collection
    to_fields: tuple[str, ...] = ("_id",)
    on_delete: Action = "no action"
    on_update: Action = "no action"
    clears: tuple[str, ...] = ()  # the fields that SET NULL or SET DEFAULT touch; empty for all
    match_full: bool = False
    deferred: bool = False  # a NO ACTION that is checked after every cascade has run
    depth_first: bool = False  # as in InnoDB, each cascade runs to its end before the next rank
    rank: int = 0  # SQL acts on a row's references in this order, which can decide a refusal
    ignore_case: bool = False


class Ttl(Model, frozen=True, kw_only=True):
    """Documents that match `where` expire this long after the date in `field`."""

    field: str
    after_seconds: int = 0
    where: Bson | None = None
