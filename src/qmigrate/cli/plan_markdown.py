"""The findings as Markdown with a Mermaid diagram, for a pull request."""

import re
from collections.abc import Iterator
from pathlib import Path

from qmigrate.cli.plan_summary import expiry_lines, rows_line, verdict_counts
from qmigrate.errors import Unsafe
from qmigrate.plan.model import Plan
from qmigrate.plan.stamp import write_whole
from qmigrate.transfer.planning import Survey
from qmigrate.translate.finding import Verdict

_TITLE = "# Moving to MongoDB: what qmigrate found"
_MOST_EDGES = 400  # Mermaid draws no more than 500
_MEANINGS = {
    Verdict.NEEDS_YOU: "Each stops `cutover` until it is settled, or accepted by name.",
    Verdict.APPROXIMATE: "These behave differently in the way stated.",
    Verdict.RUNTIME: "These hold only for writes made through qmigrate.",
    Verdict.MONGODB: "These hold for every writer.",
}


def require_report_path(path: Path, plan_path: Path) -> None:
    """A report replaces only an earlier report."""
    if path.resolve() == plan_path.resolve():
        raise Unsafe(f"--report {path} is the plan's own file. Name another.")
    try:
        with path.open("rb") as file:
            start = file.read(len(_TITLE) + 3)
    except OSError:
        return
    if start and _TITLE.encode() not in start:
        raise Unsafe(
            f"{path} exists and is not a qmigrate report. Name another file, or delete it."
        )


def write_report(found: Survey, path: Path) -> None:
    write_whole(path, "\n".join(_lines(found)) + "\n")


def _lines(found: Survey) -> Iterator[str]:
    yield from (_TITLE, "", "| Verdict | Findings | Mostly |", "|---|--:|---|")
    yield from (f"| {name} | {count:,} | {kinds} |" for name, count, kinds in verdict_counts(found))
    if found.tables is not None:
        yield from ("", rows_line(found))
    refusals = [
        f"{each.table}, key {each.key}, {each.column or 'the row'}: {each.reason}. {each.remedy}"
        for table in found.tables or ()
        for each in table.refusals[:20]
    ]
    lists = {"Refused rows": refusals, "Drift": found.drift, "Expiry": list(expiry_lines(found))}
    for title, items in lists.items():
        if items:
            yield from ("", f"## {title}", "", *(f"- {_text(item)}" for item in items))
    if diagram := list(_diagram(found.plan)):
        yield from (
            "",
            "## What a delete reaches",
            "",
            "```mermaid",
            "flowchart LR",
            *diagram,
            "```",
        )
    for verdict, meaning in _MEANINGS.items():
        if findings := [finding for finding in found.findings if finding.verdict is verdict]:
            yield from ("", f"## {verdict[0].upper()}{verdict[1:]}", "", meaning, "")
            yield from ("| Finding | Detail |", "|---|---|")
            for finding in findings:
                accepted = " (accepted)" if finding.name in found.plan.accept else ""
                yield f"| `{finding.name}`{accepted} | {_text(finding.detail)} |"


def _diagram(plan: Plan) -> Iterator[str]:
    """Nodes are numbered, so that a name is only ever a label."""
    edges = [
        (reference, name)
        for name, collection in plan.collections.items()
        for reference in collection.references.values()
    ]
    shown = edges[:_MOST_EDGES]
    names = dict.fromkeys(name for reference, child in shown for name in (reference.to, child))
    nodes = {name: f"n{number}" for number, name in enumerate(names)}
    yield from (f'    {node}["{_label(name)}"]' for name, node in nodes.items())
    for reference, child in shown:
        arrow = "-->" if reference.on_delete == "cascade" else "-.->"
        label = f"{_label(' '.join(reference.fields))}: {reference.on_delete}"
        yield f'    {nodes[reference.to]} {arrow}|"{label}"| {nodes[child]}'
    if len(edges) > len(shown):
        yield f'    more["and {len(edges) - len(shown)} more references"]'


def _label(name: str) -> str:
    return re.sub(r"[^\w ]|(?<!\w)_|_(?!\w)", lambda found: f"#{ord(found[0])};", name)


def _text(text: str) -> str:
    """Markup, links and @mentions in a name stay text. Only a plain `code span` is kept."""

    def escape(found: re.Match[str]) -> str:
        if found[1]:
            return found[0]
        return f"&#{ord(found[0])};" if found[0].isprintable() else " "

    steering = r"\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069"
    special = rf"(`[\w .=-]+`)|[`\\*\[\]<>&|~@#${steering}]|:(?=\S)|(?<=www)\.|\b_|_\b"
    return re.sub(special, escape, text)
