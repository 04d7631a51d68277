"""Parts of a table that can be read on their own."""

from dataclasses import dataclass
from typing import TypeAlias

from qmigrate.catalog.layout import Hop
from qmigrate.catalog.tables import Leaf

# A key's values as SQL text; where the key is unique only per partition, then that one's name.
Key: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Span:
    """A stretch of one leaf, in the engine's own units. It holds only under one snapshot."""

    leaf: Leaf
    start: object | None  # None is open
    end: object | None
    size: int  # roughly, in bytes


@dataclass(frozen=True)
class Keys:
    """The rows with these keys."""

    keys: list[Key]


@dataclass(frozen=True)
class Descendants:
    """The rows that lead, over `hops`, to a parent with one of these primary keys."""

    hops: tuple[Hop, ...]
    keys: list[Key]


@dataclass(frozen=True)
class KeysAlone:
    """These keys themselves, as rows of a keys-only layout, whether or not they still exist."""

    keys: list[Key]


Slice: TypeAlias = Span | Keys | Descendants | KeysAlone
