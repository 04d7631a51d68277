"""`explain`'s commands, run by the official Node driver beside Python's workers."""

import json
import subprocess
import threading
import time
from pathlib import Path

import pytest

import qmigrate
from qmigrate.plan.shipped import migrations_directory
from qmigrate.sandbox.node import install_node
from support.commands import run, wait_until
from support.descriptions import move

EXAMPLE = Path(__file__).parents[2] / "docs/node"
FIRST_ID = 2**60  # no JavaScript number tells such ids apart


@pytest.fixture
def bots(source, target, target_url):
    """guardian-bots, live, with 15 runs queued. Its commands are in commands.json."""
    folder = migrations_directory() / "guardian-bots"
    source.execute("SET demo.runs = 300")
    source.execute((folder / "schema.sql").read_text())
    source.execute(f"ALTER SEQUENCE runs_id_seq RESTART {FIRST_ID}")
    source.execute((folder / "rows.sql").read_text())
    run("plan", source.url, "--naming", "camel", "--claim-sql", folder / "claim.sql")
    move(source.url, target_url)
    Path("commands.json").write_text(run("explain", "--json").stdout)
    return qmigrate.connect(target)


def node(*arguments):
    installed = install_node("mongodb@8.0.0")
    pipe = subprocess.PIPE
    command = [installed.program, *arguments]
    return subprocess.Popen(command, env=installed.environment, stdout=pipe, stderr=pipe, text=True)


def in_node(url, body):
    """What an async function returns, given `db`, `explained` and the example's exports."""
    process = node(
        "--eval",
        f"""const {{ MongoClient, BSON }} = require("mongodb");
        const {{ Queue, LeaseLost, fill }} = require({json.dumps(str(EXAMPLE / "queue.js"))});
        const explained = require("node:fs").readFileSync("commands.json", "utf8");
        MongoClient.connect({json.dumps(url)}).then(async (client) => {{
          const db = client.db();
          console.log(JSON.stringify(await (async () => {{ {body} }})()));
          await client.close();
        }});""",
    )
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def test_node_and_python_workers_share_a_queue(bots, target, target_url):
    runs, in_python, stop = bots.queue("runs"), [], threading.Event()
    queued = target.runs.distinct("_id", {"status": "queued"})
    workers = [node(EXAMPLE / "worker.js", target_url, "commands.json", "runs") for _ in range(2)]

    def handle(job):
        in_python.append(job.id)
        time.sleep(0.01)  # or its batches would empty the queue between two of Node's polls

    python = threading.Thread(
        target=runs.work,
        args=[handle],
        kwargs={"concurrency": 2, "stop": stop, "worker": "python"},
    )

    def drained():
        for worker in workers:
            assert worker.poll() is None, worker.stderr.read()
        return not target.runs.find_one({"status": {"$in": ["queued", "running"]}})

    def raced():
        """One more round of jobs. True once both sides have won plenty in the same rounds."""
        queued.extend(job["_id"] for job in runs.enqueue_many([{"botId": 1}] * 300))
        wait_until(lambda: target.runs.count_documents({"status": "queued"}) < 150)
        done = target.runs.count_documents({"_id": {"$in": queued}, "status": "done"})
        return min(len(in_python), done - len(in_python)) > 100

    try:
        wait_until(drained)  # Node is up
        python.start()
        wait_until(raced)
        wait_until(drained)
    finally:
        stop.set()
        for worker in workers:
            worker.terminate()
    python.join()
    outputs = [worker.communicate(timeout=60) for worker in workers]
    in_nodes = [int(line.split()[1]) for stdout, _ in outputs for line in stdout.splitlines()]

    assert [stderr for _, stderr in outputs] == ["", ""]
    assert sorted(in_nodes + in_python) == sorted(queued)
    once = {"_id": {"$in": queued}, "status": "done", "attempts": 1, "_lease": {"$exists": False}}
    assert target.runs.count_documents(once) == len(queued)


def test_failing_reaping_and_a_stale_owner_in_node(bots, target, target_url):
    outcome = in_node(
        target_url,
        """const queue = new Queue(db, explained, "runs", "$status");
        const runs = db.collection("runs");
        const stale = await queue.claim();
        await queue.heartbeat(stale);
        await runs.updateOne({ _id: stale.id }, { $set: { "_lease.deadline": new Date(0) } });
        await queue.reap();
        const second = await queue.claim();
        const lost = await queue.complete(stale).catch((error) => error instanceof LeaseLost);
        await queue.fail(second, "again");
        await queue.fail(await queue.claim(), "$botId");
        const leaving = { $set: { phase: "returning" } };
        await db.collection("_qmigrate").updateOne({ _id: "migration" }, leaving);
        return [String(stale.id), lost, await queue.claim()];""",
    )
    job = target.runs.find_one(int(outcome[0]))
    assert outcome[1:] == [True, None]
    # Values that look like field paths stay text.
    assert (job["status"], job["attempts"], job["error"]) == ("failed", 3, "$botId")
    assert job["workerId"] == "$status"


def test_consume_and_a_cascade_in_node(bots, target, target_url):
    good, expired = target.magic_links.find({"userId": 1}).sort("expiresAt", -1)
    tokens = json.dumps([good["token"], good["token"], expired["token"], {"$ne": None}])
    signed_in = in_node(
        target_url,
        f"""const commands = BSON.EJSON.parse(explained), results = [];
        const send = (command, given) => db.command(fill(command, new Map(Object.entries(given))));
        for (const token of {tokens}) {{
          const reply = await send(commands.consume.magic_links[0].command, {{ "<token>": token }});
          results.push(Boolean(reply.value));
        }}
        const [run, intent] = [new BSON.ObjectId(), new BSON.ObjectId()];
        const values = {{ "<bots._id>": 2, "<run>": run, "<intent for bots>": intent }};
        for (const {{ command }} of commands.delete.bots) await send(command, values);
        values["<bots._id>"] = 3; // only as far as its own removal
        for (const {{ command }} of commands.delete.bots) {{
          await send(command, values);
          if (command.delete === "bots") break;
        }}
        return results;""",
    )
    assert signed_in == [True, False, False, False]
    assert not target.bots.find_one(2) and not target.runs.find_one({"botId": 2})
    assert target.runs.find_one({"botId": 1})
    assert not target.bots.find_one(3)
    wait_until(lambda: run("sweep", target_url) and not target.runs.find_one({"botId": 3}))
    run("verify", target_url, "--data")


def test_the_documented_way_to_an_id_shares_the_runtimes_counter(bots, target_url):
    snippet = (EXAMPLE.parent / "node.md").read_text().split("```js")[1].split("```")[0]
    assert int(in_node(target_url, f"{snippet} return String(next);")) == FIRST_ID + 300
    assert bots.queue("runs").enqueue({"botId": 1})["_id"] == FIRST_ID + 301


def test_with_a_url_every_step_names_its_index(bots, target, target_url):
    Path("qmigrate.toml").unlink()
    explained = run("explain", target_url, "--json").json
    steps = [*explained["delete"]["users"], *explained["consume"]["magic_links"]]
    own = [step for step in steps if "intent" not in step["description"]]
    assert len(own) > 6 and all(step["indexes"] for step in own)
    target.alerts.drop_indexes()
    assert "Index: none" in run("explain", target_url, "--only", "bots").stdout


def test_mistakes(bots):
    assert 'Did you mean "runs"?' in run("explain", "--only", "run", code=2).stderr
    assert "consumedAt" in run("explain", "--mark", "consumed_at", code=2).stderr
    Path("qmigrate.toml").unlink()
    assert "no plan" in run("explain", "--json", code=2).json["error"]
