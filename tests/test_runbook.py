"""The runbook's commands, as they stand on the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ledger

PAGE = (Path(__file__).parents[1] / "docs" / "runbook.md").read_text()
SCRIPTS = {
    section.partition("\n")[0]: "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    for section in PAGE.split("\n## ")
}
STORIES = [
    (["Prepare", "Rehearse"], "live"),
    (["Offline move"], "live"),
    (["Live move", "The way back"], "copied"),
]


def test_every_script_is_in_a_story():
    told = {section for sections, _ in STORIES for section in sections}
    assert told == {section for section, script in SCRIPTS.items() if script}


@pytest.mark.parametrize(("sections", "phase"), STORIES)
def test_story(source, target, target_url, sections, phase):
    source.execute(f"{ledger.SCHEMA}; INSERT INTO jobs (ticket) SELECT generate_series(1, 50)")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "QMIGRATE_SOURCE_URL": source.url,
        "QMIGRATE_TARGET_URL": target_url,
    }
    subprocess.run(
        ["sh", "-ec", "".join(SCRIPTS[each] for each in sections)], env=environment, check=True
    )

    assert target["_qmigrate"].find_one("migration")["phase"] == phase
    assert target.jobs.count_documents({}) == 50
