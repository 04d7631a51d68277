"""Small changes to a state, shared by recognition and the claim's reader."""

from msgspec.structs import replace

from qmigrate.plan.queue import Attempts, State
from qmigrate.plan.values import Bson
from qmigrate.translate.filters import Filter, all_of


def narrowed(state: State, condition: Filter) -> State:
    """The state, recognised only where the condition holds too."""
    return replace(state, where=Bson(all_of(state.filter, condition))) if condition else state


def spent(state: State, attempts: Attempts) -> State:
    """The state, with no attempt left."""
    limit = f"${attempts.limit}" if isinstance(attempts.limit, str) else attempts.limit
    state = narrowed(state, {"$expr": {"$gte": [f"${attempts.field}", limit]}})
    return replace(state, compute=state.compute | {attempts.field: Bson(limit)})
