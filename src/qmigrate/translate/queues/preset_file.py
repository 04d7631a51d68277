"""A library's preset: migrations/NAME/preset.toml. Lists of names are separated by spaces."""

import tomllib
from functools import cache
from typing import Literal

import msgspec

from qmigrate.plan.queue import Queue
from qmigrate.plan.rules import Action
from qmigrate.plan.shipped import migrations_directory
from qmigrate.plan.values import Bson, Model


class Link(Model, frozen=True, kw_only=True):
    """A reference that the library keeps without declaring it, or otherwise than declared."""

    table: str
    column: str
    to: str  # the table whose key it holds
    on_delete: Action = "restrict"


class Inherited(Model, frozen=True, kw_only=True):
    """Columns that a new job takes from the row that it refers to, where that has a value."""

    via: str  # the job's column that holds the reference
    columns: str


class Retention(Model, frozen=True, kw_only=True):
    table: str
    column: str
    keep: str  # as --ttl writes a duration
    why: str


class Replaced(Model, frozen=True, kw_only=True):
    kind: str = "trigger function"  # of findings
    names: str  # shell patterns, for NAME or TABLE.NAME
    by: str


class Lost(Model, frozen=True, kw_only=True):
    kind: str = "trigger function"
    names: str = ""  # of what did it
    topic: str = ""  # makes it a finding of its own
    what: str


class Preset(Model, frozen=True, kw_only=True):
    """Written in SQL's names. An installation may put a prefix before each of its tables."""

    version: Literal[1]
    library: str
    release: str
    jobs: str
    signature: str  # columns of `jobs` that tell the library, in any release
    beside: str = ""  # tables that do too
    columns: str  # all of `jobs` in this release
    functions: str = ""  # that this release has
    tables: str  # the library's others
    queue: Queue
    references: tuple[Link, ...] = ()
    inherited: Inherited | None = None
    retention: tuple[Retention, ...] = ()
    replaced: tuple[Replaced, ...] = ()
    lost: tuple[Lost, ...] = ()


@cache
def presets() -> tuple[Preset, ...]:
    return tuple(
        msgspec.convert(
            tomllib.loads(path.read_text("utf-8")),
            Preset,
            dec_hook=lambda _, text: Bson.parse(text),
        )
        for path in sorted(migrations_directory().glob("*/preset.toml"))
    )
