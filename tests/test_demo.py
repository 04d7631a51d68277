import subprocess

import psycopg

from support.commands import finish, run, start


def test_the_live_demo_tells_the_whole_story():
    said = finish(start("demo", "--live", "--runs", "400")).stdout
    for line in (
        "Writers were paused",
        "None will run again",
        "Deleting user 1",
        "signed in once",
        "was refused",
    ):
        assert line in said


def test_the_servers_can_be_kept():
    result = finish(start("demo", "--runs", "100", "--keep", "--json")).json
    try:
        commands = [step["command"].split()[0] for step in result["steps"]]
        assert commands == ["plan", "copy", "compare", "verify", "cutover"]
        psycopg.connect(result["source_url"]).close()
        run("verify", result["target_url"], "--data")
    finally:
        subprocess.run(["sh", "-c", result["stop"]], check=True)
