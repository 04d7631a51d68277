"""The checks that `verify` adds when it has a plan. Each returns a remark, or raises."""

from collections.abc import Callable

from qmigrate.errors import CheckFailed
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import converge
from qmigrate.runtime.client import Database


def plan_checks(*, data: bool) -> dict[str, Callable[[Database, Plan], str]]:
    return {"indexes and validators": _schema_matches}


def _schema_matches(db: Database, plan: Plan) -> str:
    if drift := converge(db, plan, dry_run=True).drift:
        lines = "\n".join(map(str, drift))
        raise CheckFailed(f"The target differs from the plan. Run `qmigrate bootstrap`.\n{lines}")
    return f"{len(plan.collections):,} collections match the plan"
