from qmigrate.cli.options import Json, MongoUrl, PlanFile
from qmigrate.cli.output import print_json, say


def sweep(url: MongoUrl, plan: PlanFile = None, json: Json = False) -> None:
    """Finish interrupted deletes, expire documents that have dependants, and reap leases."""
    import msgspec

    from qmigrate.runtime.store import connect

    with connect(url, plan) as store:
        report = store.sweep()
    if json:
        print_json({"ok": True} | msgspec.structs.asdict(report))
        return
    say(f"Interrupted steps: {report.finished:,} finished, {report.discarded:,} discarded.")
    for name, count in report.deleted.items():
        say(f"{name}: {count:,} deleted.")
    for name, count in report.kept.items():
        say(f"{name}: {count:,} expired but kept, since a reference refuses the delete.", "yellow")
    for name, count in report.reaped.items():
        say(f"{name}: {count:,} jobs reaped.")
