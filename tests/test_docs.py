"""The manual covers every option, its links lead somewhere, and its examples run."""

import re
from pathlib import Path

import pytest
import typer
from pymongo import WriteConcern

import qmigrate
from qmigrate.cli.app import app
from qmigrate.plan.shipped import migrations_directory
from support.commands import run

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
COMMANDS = typer.main.get_command(app).commands


def options_of(command):
    return {name for each in command.params for name in each.opts if name.startswith("--")}


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "db:verify"])
def test_each_option_has_help_and_stands_on_a_page_that_shows_its_command(name):
    pages = [
        text for text in PAGES.values() if re.search(rf"^qmigrate {name}\b", text, re.MULTILINE)
    ]
    documented = set(re.findall(r"--[a-z-]+", "".join(pages)))
    assert options_of(COMMANDS[name]) - documented == set()
    assert COMMANDS[name].help and all(each.help for each in COMMANDS[name].params)


def test_no_page_shows_an_option_that_its_command_lacks():
    for path, text in PAGES.items():
        for name, rest in re.findall(r"^(?:\$ )?qmigrate ([a-z]+) ([^|&#\n]*)", text, re.MULTILINE):
            if "--" in rest:
                assert set(re.findall(r"--[a-z-]+", rest)) <= options_of(COMMANDS[name]), path


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            destination = (path.parent / file).resolve() if file else path
            assert destination.exists(), f"{path.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[destination], re.MULTILINE)
                anchors = {
                    re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
                }
                assert anchor in anchors, f"{path.name}: {file}#{anchor}"
    for path in ROOT.glob("docs/*.md"):
        assert f"docs/{path.name}" in PAGES[ROOT / "README.md"]


def test_the_python_examples_run(source, target, target_url):
    for script in ("schema.sql", "rows.sql"):
        source.execute(
            "SET demo.runs = 400;" + (migrations_directory() / "guardian-bots" / script).read_text()
        )
    run("plan", source.url)
    for command in ("copy", "cutover"):
        run(command, source.url, target_url)
    checked, queue = [], qmigrate.connect(target).queue("runs")
    given = {
        "db": target,
        "client": target.client,
        "WriteConcern": WriteConcern,
        "check": checked.append,
        "token": source.value(
            "SELECT token FROM magic_links WHERE user_id = 2 AND expires_at > now()"
        ),
    }

    for page in ("README.md", "docs/runtime.md", "docs/queues.md", "docs/workers.md"):
        for example in re.findall(r"```python\n(.*?)```", PAGES[ROOT / page], re.DOTALL):
            queue.enqueue_many([{"bot_id": 3}, {"bot_id": 3}])
            given["job"] = queue.claim("worker-0")
            exec(example, given)

    assert given["link"]["consumed_at"]
    assert len(checked) == 1
    assert target.receipts.count_documents({}) == 1
    assert not target.users.find_one({"email": "ada@example.com"})
