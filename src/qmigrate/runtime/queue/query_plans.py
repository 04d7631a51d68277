"""Whether the server finds a queue's next job through an index."""

from qmigrate.plan.model import Plan
from qmigrate.runtime.client import CODEC, Database, Document
from qmigrate.runtime.query_plans import values_under
from qmigrate.runtime.queue.commands import Commands
from qmigrate.runtime.queue.terms import all_of


def unindexed_claims(db: Database, plan: Plan, queue: str) -> list[str]:
    """A sentence for each kind of claim that no index gives in order. Reads no job."""
    commands = Commands(plan, queue)
    claims = {"": commands.filters.claimable()} | {
        f" by {field}": commands.filters.claimable({field: [""]}) for field in commands.queue.route
    }
    return [
        f"A claim on {queue}{kind} is served by no index. Run `qmigrate bootstrap`."
        for kind, claimable in claims.items()
        if not all(
            _is_served(db, commands, all_of(claimable, tier.filter))
            for tier in commands.order.tiers
        )
    ]


def _is_served(db: Database, commands: Commands, condition: Document) -> bool:
    query = {"filter": condition, "sort": commands.order.sort, "limit": 1}
    explained = db.command(
        "explain",
        {"find": commands.queue.collection, **query},
        verbosity="queryPlanner",
        codec_options=CODEC,
    )["queryPlanner"]
    # Through mongos, each shard has plans of its own.
    return all(map(_has_ordered_plan, explained["winningPlan"].get("shards", [explained])))


def _has_ordered_plan(explained: Document) -> bool:
    # Which plan wins depends on today's jobs; what matters is that an ordered one exists.
    for plan in (explained["winningPlan"], *explained.get("rejectedPlans", ())):
        names = set(values_under(plan, "stage"))
        indexes = set(values_under(plan, "indexName")) - {"_id_"}
        if indexes and not names & {"COLLSCAN", "SORT"}:
            return True
    return False
