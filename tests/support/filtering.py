"""A plan file whose collection has a condition on its rows."""

from pathlib import Path

from support.commands import run


def plan_with_rows(source, collection, condition):
    run("plan", source.url, "--no-rows")
    plan, heading = Path("qmigrate.toml"), f"[collections.{collection}]\n"
    assert heading in plan.read_text()
    plan.write_text(plan.read_text().replace(heading, f'{heading}rows = "{condition}"\n'))
