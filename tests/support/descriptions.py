"""The queues that `plan` would describe."""

from qmigrate.translate.infer import infer_plan
from qmigrate.translate.queues import ClaimFile, describe_queues
from support.commands import run

# One table with a column for everything that a claim may use.
JOBS = """
CREATE TYPE urgency AS ENUM ('now', 'soon', 'later');
CREATE TABLE jobs (
    id           bigserial PRIMARY KEY,
    status       text NOT NULL DEFAULT 'pending',
    queue        text NOT NULL DEFAULT 'default',
    tenant       integer,
    urgency      urgency NOT NULL DEFAULT 'soon',
    priority     integer,
    payload      jsonb,
    attempts     integer NOT NULL DEFAULT 0,
    max_attempts integer NOT NULL DEFAULT 3,
    run_at       timestamptz,
    created_at   timestamptz NOT NULL DEFAULT now(),
    locked_at    timestamptz,
    locked_until timestamptz,
    locked_by    text,
    finished_at  timestamptz,
    last_error   text
);
"""


def described(catalog, claim=None):
    """Every queue by name, given the text of a claim file or none."""
    bare = infer_plan(catalog)
    bare.queues.clear()
    return describe_queues(catalog, bare, [ClaimFile("claim.sql", claim)] if claim else []).queues


def move(source_url, target_url):
    """Copy and cut over, leaving running jobs as they are. No finding may be open."""
    run("copy", source_url, target_url)
    return run("cutover", source_url, target_url, "--no-fence", "--running", "keep", "--json")
