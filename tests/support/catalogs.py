"""Reading a test database's catalog, and planning from it."""

from qmigrate.plan.model import Selection
from qmigrate.source.engine import open_source
from qmigrate.translate.findings import find_all
from qmigrate.translate.infer import PlanOptions, infer_plan


def catalog_of(url, **selection):
    with open_source(url) as source, source.snapshot(Selection(**selection)) as snapshot:
        return snapshot.catalog


def plan_of(source, sql="", **options):
    """Runs the SQL, then gives the catalog and its plan."""
    source.execute(sql)
    catalog = catalog_of(source.url)
    return catalog, infer_plan(catalog, PlanOptions(**options))


def findings_by_name(catalog, plan):
    return {finding.name: finding for finding in find_all(catalog, plan)}
