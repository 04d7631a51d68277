"""What `qmigrate plan` prints: a short summary first, then what needs a person."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from shlex import quote
from textwrap import fill

from rich.tree import Tree

from qmigrate.cli.output import out, plain, print_json, say
from qmigrate.cli.row_reports import show_tables, tables_json
from qmigrate.errors import CheckFailed
from qmigrate.plan.sharding import HASHED_ID
from qmigrate.plan.spelling import did_you_mean
from qmigrate.plan.writer import toml_line
from qmigrate.transfer.planning import Survey
from qmigrate.translate.cascades import Branch, cascade_trees
from qmigrate.translate.expiry import ttl_name
from qmigrate.translate.finding import Finding, Verdict
from qmigrate.translate.sharding import SHARD_KEY_LINE, suggest_shard_keys

_COUNTS = ("read", "refused")
_LISTED = 12  # of each kind of thing, without --all
_BRANCHES = 20
_TREE_DEPTH = 20
_STYLES = {
    Verdict.MONGODB: "green", Verdict.RUNTIME: "cyan", Verdict.APPROXIMATE: "yellow",
    Verdict.NEEDS_YOU: "red",
}  # fmt: skip


def show_survey(found: Survey, show_all: bool) -> None:
    most = None if show_all else _LISTED
    say(headline(found), "bold")
    if found.dropped_options:
        say(f"The file that it replaced also had: {' '.join(found.dropped_options)}", "yellow")
    say()
    for verdict, count, kinds in verdict_counts(found):
        say(f"{count:>6,}  {verdict:<24} {kinds}".rstrip(), _STYLES[verdict] if count else "dim")
    _section("Drift between the plan and the source", found.drift, most)
    _findings("Needs you", found.open_findings, most)
    queues = [f for f in found.findings if f.kind in ("queue", "queue-assumed", "library")]
    _findings("Queues", [f for f in queues if f.verdict is not Verdict.NEEDS_YOU], most)
    _cascades(cascade_trees(found.plan), None if show_all else _BRANCHES)
    _section("Expiry", list(expiry_lines(found)), most)
    _section("Sharding", list(_shard_lines(found)), most)
    names = [finding.name for finding in found.open_findings]
    stale = [f'"{name}".{did_you_mean(name, names)}' for name in found.stale_accepts]
    _section("Under `accept`, but no finding has the name", stale, most)
    if show_all:
        shown = {*found.open_findings, *queues}
        for verdict in reversed(Verdict):
            title = "Accepted" if verdict is Verdict.NEEDS_YOU else verdict[0].upper() + verdict[1:]
            _findings(title, [f for f in found.findings if f.verdict is verdict and f not in shown])
    say()
    if found.tables is not None:
        say(rows_line(found), "red" if found.refused else "")
        if found.refused:
            show_tables([table for table in found.tables if table.refused], _COUNTS)
    if found.open_findings:
        say(
            f"Open findings stop `cutover`, not `copy`. Settle each, or list it under `accept` in "
            f"{found.path}."
        )
    if not show_all:
        say("--all lists every finding, and --report FILE.md writes them down.", "dim")


def conclude(found: Survey, *, check: bool, json: bool) -> None:
    """Print the JSON, or raise what makes the command fail."""
    result = _as_json(found)
    if found.denied:
        found.denied.details |= result
        raise found.denied
    faults = {
        "open findings": len(found.open_findings),
        "differences from the source": len(found.drift),
        "refused rows": found.refused,
    }
    if check and any(faults.values()):
        listed = ", ".join(f"{name}: {count:,}" for name, count in faults.items() if count)
        raise CheckFailed(f"The plan is not ready ({listed}).", **result)
    if json:
        print_json({"ok": True} | result)


def headline(found: Survey) -> str:
    plan = found.plan
    size = f"{_counted(len(plan.collections), 'collection')}, {_counted(len(plan.queues), 'queue')}"
    if found.written:
        return f"Wrote {found.path}: {size}."
    return f"Kept {found.path} as it is: {size}." if found.kept else f"Inferred a plan: {size}."


def verdict_counts(found: Survey) -> Iterator[tuple[Verdict, int, str]]:
    """Each verdict, how many findings have it, and their commonest kinds."""
    for verdict in Verdict:
        kinds = Counter(finding.kind for finding in found.findings if finding.verdict is verdict)
        words = [f"{count} {kind}" for kind, count in kinds.most_common(4)]
        text = ", ".join(words + ["..."] * (len(kinds) > 4))
        if verdict is Verdict.NEEDS_YOU and kinds.total() > len(found.open_findings):
            text += f" ({kinds.total() - len(found.open_findings)} accepted)"
        yield verdict, kinds.total(), text


def expiry_lines(found: Survey) -> Iterator[str]:
    for each in found.expiring:
        field = found.plan.collections[each.collection].ttl[each.rule].field
        rows = ("" if each.exact else "at most ") + _counted(each.rows, "row")
        yield f"{each.collection}.{field}: {rows} already expired, and will go at cutover."
    for idea in found.suggestions:
        how = f"--ttl {quote(idea.option)}"
        if found.kept or not idea.option:
            line = toml_line(ttl_name(idea.collection, idea.ttl), idea.ttl)
            how = f"under [collections.{idea.collection}.ttl], {line}"
        yield f"Suggested, as {idea.reason}: {how}"
    for finding in found.findings:
        if finding.kind == "retention":
            yield f"Suggested: {finding.detail}"


def _shard_lines(found: Survey) -> Iterator[str]:
    for name in suggest_shard_keys(found.plan):
        if name in found.large:
            yield f"Suggested, as {name} is large: under [collections.{name}], {SHARD_KEY_LINE}"
    for name, collection in found.plan.collections.items():
        if collection.shard_key:
            yield f"{name} has a shard key: a hash of _id."


def rows_line(found: Survey) -> str:
    read = _counted(sum(table.read for table in found.tables or ()), "row")
    return f"Read {read}: `copy` would refuse {f'{found.refused:,}' if found.refused else 'none'}."


def _as_json(found: Survey) -> dict[str, object]:
    return {
        "plan": str(found.path),
        "written": found.written,
        "queues": list(found.plan.queues),
        "open_findings": [finding.name for finding in found.open_findings],
        "findings": [
            {"name": each.name, "kind": each.kind, "table": each.table, "subject": each.subject}
            | {"verdict": each.verdict.value, "detail": each.detail}
            for each in found.findings
        ],
        "stale_accepts": found.stale_accepts,
        "drift": found.drift,
        "expiring": [asdict(each) for each in found.expiring],
        "suggestions": [asdict(each) for each in found.suggestions],
        "suggested_shard_keys": dict.fromkeys(suggest_shard_keys(found.plan), HASHED_ID),
        "rows_read": found.tables is not None,
    } | tables_json(found.tables or [], _COUNTS)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _section(title: str, lines: list[str], most: int | None) -> None:
    if lines:
        say(f"\n{title}", "bold")
        for line in lines[:most]:
            say(f"  {_one_line(line)}")
        _more(len(lines), most)


def _findings(title: str, findings: list[Finding], most: int | None = None) -> None:
    if findings:
        say(f"\n{title}", "bold")
    for finding in findings[:most]:
        say(f"  {finding.name}", _STYLES[finding.verdict])
        detail = f"      {_one_line(finding.detail)}"
        if out.is_terminal:
            detail = fill(detail, out.width, subsequent_indent=" " * 6, break_on_hyphens=False)
        say(detail)
    _more(len(findings), most)


def _cascades(branches: list[Branch], most: int | None) -> None:
    if not branches:
        return
    say("\nWhat a delete reaches", "bold")
    forest = Tree("", hide_root=True)
    path = [forest]
    for branch in branches[:most]:
        label = plain(_one_line(branch.collection))
        if via := branch.reference:
            above = ", as above" if branch.repeated else ""
            label += plain(_one_line(f" ({', '.join(via.fields)}): {via.on_delete}{above}"), "dim")
        del path[min(branch.depth, _TREE_DEPTH) + 1 :]
        path.append(path[-1].add(label))
    out.print(forest)
    _more(len(branches), most)


def _more(count: int, most: int | None) -> None:
    if most and count > most:
        say(f"  and {count - most:,} more", "dim")
