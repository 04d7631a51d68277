import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from qmigrate.cli.options import Json, SourceUrl


class Naming(StrEnum):
    KEEP = "keep"
    CAMEL = "camel"


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


def plan(
    source: SourceUrl,
    out: Annotated[
        Path | None,
        typer.Option("--out", "--plan", metavar="FILE", help="The plan. Default: qmigrate.toml."),
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Write no plan. Fail on open findings, drift or refused rows."
        ),
    ] = False,
    schema: Annotated[list[str] | None, _option("--schema", "S", "Only this schema.")] = None,
    table: Annotated[list[str] | None, _option("--table", "T", "Only this table.")] = None,
    exclude: Annotated[list[str] | None, _option("--exclude", "T", "Not this table.")] = None,
    naming: Annotated[
        Naming, typer.Option("--naming", case_sensitive=False, help="How fields are named.")
    ] = Naming.KEEP,
    ttl: Annotated[
        list[str] | None,
        _option("--ttl", "TABLE.COLUMN[+DURATION]", "Expire documents: runs.finished_at+30d."),
    ] = None,
    owner: Annotated[
        list[str] | None,
        _option("--owner", "FIELD=COLUMN", "Copy an ancestor's id: runs.owner_id=bots.user_id."),
    ] = None,
    claim_sql: Annotated[
        list[Path] | None, _option("--claim-sql", "FILE", "The SQL by which workers claim jobs.")
    ] = None,
    report: Annotated[
        Path | None, _option("--report", "FILE.md", "Also write the findings as Markdown.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every finding.")] = False,
    no_rows: Annotated[
        bool, typer.Option("--no-rows", help="Skip the search for rows that copy would refuse.")
    ] = False,
    json: Json = False,
) -> None:
    """Write qmigrate.toml, and report what SQL did that MongoDB will not. Only reads the source.

    --schema, --table, --exclude, --ttl, --owner and --claim-sql may be repeated.
    """
    gc.set_threshold(500_000)  # a large catalog is many objects, and all of them stay
    from qmigrate.cli.plan_markdown import require_report_path, write_report
    from qmigrate.cli.plan_summary import conclude, show_survey
    from qmigrate.cli.progress import ShownProgress
    from qmigrate.plan.file import DEFAULT_PATH, load_plan
    from qmigrate.plan.model import Selection
    from qmigrate.transfer.planning import survey
    from qmigrate.translate.infer import PlanOptions
    from qmigrate.translate.queues import read_claim_file

    options = PlanOptions(
        selection=Selection(
            schemas=tuple(schema or ()), tables=tuple(table or ()), exclude=tuple(exclude or ())
        ),
        naming="camel" if naming is Naming.CAMEL else "keep",
        ttl=tuple(ttl or ()),
        owners=tuple(owner or ()),
        claim_sql=[read_claim_file(path) for path in claim_sql or ()],
    )
    if check and out:
        load_plan(out)  # a mistyped path must not pass the check
    path = out or DEFAULT_PATH
    if report:
        require_report_path(report, path)
    found = survey(
        source, path, options, write=not check, read_rows=not no_rows, progress=ShownProgress()
    )
    if report:
        write_report(found, report)
    if not json:
        show_survey(found, show_all)
    conclude(found, check=check, json=json)
