"""Which names MongoDB and qmigrate allow."""

import re
from typing import Literal

from qmigrate.plan.model import EXACT, LEASE, PARTITION, RESERVED_PREFIX

Naming = Literal["keep", "camel"]

RESERVED_FIELDS = ("_id", EXACT, LEASE, PARTITION)


def is_field_name(name: str) -> bool:
    return name not in RESERVED_FIELDS and not re.search(r"\A\Z|\A\$|[.\0]", name)


def is_collection_name(name: str) -> bool:
    return (
        len(name.encode()) <= 190  # what a namespace's 255 bytes leave beside any database's name
        and not name.startswith((RESERVED_PREFIX, "system."))
        and not re.search(r"\A\Z|[$\0]|\A\.|\.\.|\.\Z", name)
    )


def camel(name: str) -> str:
    """queued_at becomes queuedAt. Underscores at either end stay."""
    return re.sub(r"(?<=[^\W_])_+([^\W_])", lambda match: match[1].upper(), name)


def is_index_name(name: str) -> bool:
    return (
        name not in ("", "*", "_id_") and not name.startswith(RESERVED_PREFIX) and "\0" not in name
    )


def usual_field_name(column: str, naming: Naming) -> str:
    """The field that a column gets, unless another column has that name."""
    name = column
    if not is_field_name(name):
        name = re.sub(r"^\$|\.", "_", name)
        name = name if is_field_name(name) else f"{name}_"
    return camel(name) if naming == "camel" else name
