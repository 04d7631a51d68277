"""`status` for a person."""

from rich.filesize import decimal

from qmigrate.cli.output import print_table, say
from qmigrate.runtime.health import STATES, QueueHealth
from qmigrate.runtime.phase import Phase
from qmigrate.runtime.status import Status

_DENIED = "this role may not read it"
_MEANINGS = {
    Phase.NONE: "no migration has run here; MongoDB owns the jobs",
    Phase.COPYING: "the copy is unfinished; SQL owns the jobs",
    Phase.COPIED: "SQL owns the jobs until cutover",
    Phase.FOLLOWING: "SQL owns the jobs until cutover",
    Phase.LIVE: "MongoDB owns the jobs",
    Phase.RETURNING: "rollback is unfinished",
}


def print_status(status: Status) -> None:
    say(f"Phase: {status.phase} ({_MEANINGS[status.phase]})", "bold")
    if mover := status.mover:
        seen = _duration(mover.seen_seconds_ago)
        say(f"Mover: {mover.command}, process {mover.pid} on {mover.host}, seen {seen} ago")
    if feed := status.following:
        retained = feed.retained_wal_bytes
        wal = "" if retained is None else f"; the source retains {decimal(retained)} of WAL"
        say(f"Lag: {_duration(feed.lag_seconds)}{wal}")
        if feed.uncovered:
            say(f"Brought level only at cutover: {', '.join(feed.uncovered)}")
    conflicts = status.write_conflicts
    say(f"Write conflicts: {_DENIED if conflicts is None else f'{conflicts:,} on this server'}")
    say()
    if not status.queues:
        say("No queue is described. See `qmigrate plan --claim-sql`.")
        return
    depths = [[name, *health.depth.values()] for name, health in status.queues.items()]
    print_table(["Queue", *map(str.title, STATES)], depths)
    for name, health in status.queues.items():
        say(f"\n{name}", "bold")
        for label, text in _details(health).items():
            say(f"  {label:<20}{text}")


def _details(health: QueueHealth) -> dict[str, str]:
    age, storage = health.oldest_ready_seconds, health.storage
    return {
        "Oldest ready job": (
            "unknown: jobs carry no time"
            if age is None
            else (_duration(age) if health.depth["ready"] else "none is ready")
        ),
        "Leases": f"{health.leases:,} held, {health.expired_leases:,} expired",
        "Near attempt limit": f"{health.near_attempt_limit:,}",
        "Claim query": f"{health.claim_milliseconds:.1f} ms, "
        + ("by its index" if health.claim_uses_index else "NO INDEX: run `qmigrate bootstrap`"),
        "Storage": (
            f"{decimal(storage.data_bytes)} of data in {decimal(storage.storage_bytes)} on disk "
            f"({decimal(storage.free_bytes)} reusable), {decimal(storage.index_bytes)} of indexes"
            if storage
            else _DENIED
        ),
    }


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"
