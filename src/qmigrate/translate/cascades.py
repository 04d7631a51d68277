"""What a delete reaches, as trees."""

from collections import defaultdict
from dataclasses import dataclass

from qmigrate.plan.model import Plan
from qmigrate.plan.rules import Reference


@dataclass(frozen=True)
class Branch:
    depth: int
    collection: str
    reference: Reference | None = None  # None for a root
    repeated: bool = False  # its own dependants are drawn elsewhere


def cascade_trees(plan: Plan) -> list[Branch]:
    """In drawing order. Each reference appears once, so cycles and diamonds stay small."""
    children: dict[str, list[tuple[str, Reference]]] = defaultdict(list)
    for name, collection in plan.collections.items():
        for reference in collection.references.values():
            children[reference.to].append((name, reference))
    reached = {
        name
        for parent, below in children.items()
        for name, reference in below
        if reference.on_delete == "cascade" and name != parent
    }
    branches: list[Branch] = []
    drawn: set[str] = set()
    for root in sorted(children, key=lambda name: (name in reached, name)):
        pending: list[tuple[int, str, Reference | None]] = (
            [] if root in drawn else [(0, root, None)]
        )
        while pending:
            depth, name, via = pending.pop()
            goes_on = name in children and (via is None or via.on_delete == "cascade")
            branches.append(Branch(depth, name, via, repeated=goes_on and name in drawn))
            if goes_on and name not in drawn:
                drawn.add(name)
                pending += [(depth + 1, *child) for child in reversed(children[name])]
    return branches
