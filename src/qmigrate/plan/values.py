"""MongoDB values inside a plan. TOML has no null, so they are written as Extended JSON text."""

import json
from typing import Any, Self

import msgspec
from bson import json_util
from bson.binary import UuidRepresentation

_OPTIONS = json_util.RELAXED_JSON_OPTIONS.with_options(
    tz_aware=True, uuid_representation=UuidRepresentation.UNSPECIFIED
)


class Model(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """The base of every part of a plan."""


class Bson:
    """A filter, an aggregation expression or a constant. Treat `value` as read-only."""

    __slots__ = ("_text", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._text: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(json.loads(text, object_pairs_hook=_object))

    def __str__(self) -> str:
        if self._text is None:
            self._text = json_util.dumps(self.value, json_options=_OPTIONS, ensure_ascii=False)
        return self._text

    def __repr__(self) -> str:
        return f"Bson({self})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bson) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


def _object(pairs: list[tuple[str, Any]]) -> Any:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key, so one condition would be lost; use $and")
    # $regex is an operator here, not the old spelling of a value.
    return members if "$regex" in members else json_util.object_hook(members, _OPTIONS)
