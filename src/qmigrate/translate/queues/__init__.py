"""From a user's queues to their descriptions: by claim SQL, a library's preset, or recognition."""

from collections.abc import Sequence

from msgspec.structs import replace

from qmigrate.catalog.model import Catalog
from qmigrate.errors import UsageError
from qmigrate.plan.model import Plan
from qmigrate.plan.queue_check import queue_problems
from qmigrate.translate.queues.claim import claimed_queues
from qmigrate.translate.queues.claim_file import ClaimFile, read_claim_file
from qmigrate.translate.queues.job_table import JobTable
from qmigrate.translate.queues.libraries import installations, with_preset
from qmigrate.translate.queues.recognition import recognise
from qmigrate.translate.queues.report import queue_findings

__all__ = ["ClaimFile", "describe_queues", "queue_findings", "read_claim_file"]


def describe_queues(catalog: Catalog, plan: Plan, claim_sql: Sequence[ClaimFile] = ()) -> Plan:
    """The user's own SQL counts most, then a preset, then a guess."""
    tables = [
        JobTable(name, collection, table, catalog)
        for name, collection in plan.collections.items()
        if (table := catalog.table_of(collection))
    ]
    claimed = claimed_queues(claim_sql, tables, catalog.dialect)
    if problems := queue_problems(replace(plan, queues=claimed)):
        raise UsageError(
            f"The statements in {claim_sql[0].name} do not make a whole queue. {problems[0]}"
        )
    libraries: set[tuple[str, str]] = set()
    for found in installations(catalog):
        libraries |= {(found.jobs.schema, name) for name in found.tables}
        if found.known:
            plan = with_preset(catalog, plan, found)
        else:
            libraries.remove((found.jobs.schema, found.jobs.name))
    guessed = {
        jobs.name: queue
        for jobs in tables
        if (jobs.table.schema, jobs.table.name) not in libraries
        and (queue := recognise(jobs))
        and not queue_problems(replace(plan, queues={jobs.name: queue}))
    }
    return replace(plan, queues=guessed | plan.queues | claimed)
