"""A small hand-written plan, for tests of the runtime."""

import qmigrate
from qmigrate.plan.file import parse_plan

BOTS = """
version = 1
counters = { users_id = {}, bots_id = {}, runs_id = {} }

[collections.users]
key = ["id"]
columns.id = { type = "long", required = true, default.counter = "users_id" }
columns.email = { type = "string", max_length = 40, ignore_case = true }
columns.joined = { type = "date", required = true, default.generate = "now" }
indexes.users_email = { keys.email = 1, unique = true, ignore_case = true, where = '{"email": {"$gte": ""}}' }

[collections.bots]
key = ["id"]
columns.id = { type = "long", required = true, default.counter = "bots_id" }
columns.user_id = { type = "long", required = true }
columns.name = { type = "string" }
columns.budget = { type = "decimal", digits = [6, 2] }
columns.settings = { type = "json" }
references.bots_user = { fields = ["user_id"], to = "users", on_delete = "cascade" }
checks.budget_positive = '{"$or": [{"budget": null}, {"budget": {"$gt": 0}}]}'

[collections.runs]
key = ["id"]
columns.id = { type = "long", required = true, default.counter = "runs_id" }
columns.bot_id = { type = "long", required = true }
columns.status = { type = "string", required = true, enum = ["queued", "running", "done"], default.value = '"queued"' }
references.runs_bot = { fields = ["bot_id"], to = "bots", on_delete = "cascade" }
owners.owner_id = { via = ["runs_bot"], field = "user_id" }

[collections.links]
key = ["id"]
columns.id = { type = "uuid", required = true, default.generate = "uuid" }
columns.token = { type = "string", required = true }
columns.expires_at = { type = "date", required = true }
columns.consumed_at = { type = "date" }
indexes.links_token = { keys.token = 1, unique = true }
indexes.links_expiry = { keys.expires_at = 1 }
ttl.links_ttl = { field = "expires_at", after_seconds = 3600 }
"""  # noqa: E501

QUEUE = """
[queues.runs]
collection = "runs"
ready.set.status = "queued"
running.set.status = "running"
done.set.status = "done"
"""


def bots_plan(*edits, extra=""):
    """The plan, after replacing each (old, new) in its text."""
    return parse_plan(bots_text(*edits, extra=extra))


def bots_text(*edits, extra=""):
    text = BOTS
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return text + extra


def set_phase(db, phase):
    db["_qmigrate"].update_one(
        {"_id": "migration"}, {"$set": {"version": 1, "phase": phase}}, upsert=True
    )


def open_store(db, plan):
    qmigrate.bootstrap(db, plan)
    return qmigrate.connect(db, plan)
