from pathlib import Path
from typing import Annotated

import typer

from qmigrate.cli.options import Json, MongoUrl, PlanFile
from qmigrate.cli.output import print_json, say


def verify(
    url: MongoUrl,
    plan: PlanFile = None,
    data: Annotated[
        bool, typer.Option("--data", help="Also read every reference, looking for orphans.")
    ] = False,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a JUnit XML report.")
    ] = None,
    json: Json = False,
) -> None:
    """Prove that MongoDB hands a job to one claimant only, and that it keeps the plan's rules."""
    from qmigrate.runtime import probe
    from qmigrate.runtime.junit import write_junit

    report = probe.verify(url, plan, data)
    if not json:
        width = max(len(step.name) for step in report.steps)
        for step in report.steps:
            line = f"{step.name:<{width}} {step.milliseconds:7.1f} ms"
            if step.ok:
                say(f"ok    {line}  {step.detail}".rstrip())
            else:
                say(f"FAIL  {line}", "bold red")
    if junit:
        write_junit(report, junit)
    report.require_ok()
    if json:
        print_json({"ok": True, "steps": report.steps})
    else:
        say(f"All {len(report.steps)} steps passed.", "green")
