// graphile-worker through its own API: `fill URL`, `drain URL` or `duplicate URL`.
const { Logger, makeWorkerUtils, runOnce } = require("graphile-worker");

const [action, url] = process.argv.slice(2);
const options = { connectionString: url, concurrency: 1, logger: new Logger(() => () => {}) };
const inHours = (hours) => new Date(Date.now() + hours * 3600_000);

async function drain() {
  const ran = [];
  const record = ({ label }) => {
    ran.push(label);
    if (label.startsWith("doomed")) throw new Error(label);
  };
  await runOnce(options, { mail: record, report: record });
  return ran;
}

async function fill(utils) {
  await utils.migrate();
  const add = (label, spec, task = "mail") => utils.addJob(task, { label }, spec);
  await add("completed");
  await add("doomed: no attempts left", { maxAttempts: 1 });
  const retried = await add("doomed: retried");
  await drain();
  await utils.rescheduleJobs([retried.id], { runAt: inHours(-1) });

  // A worker that never finishes its job, as if it were still running when this process ends.
  await add("running", { queueName: "held" }, "slow");
  await new Promise((started) => runOnce(options, { slow: () => new Promise(() => started()) }));

  await add("never: its queue is held", { queueName: "held", priority: -9 });
  await add("never: later", { runAt: inHours(1), priority: -9, queueName: "queue 0" });
  await add("unique", { jobKey: "once", flags: ["flag"] });
  await add("doomed", { priority: 1 });
  await utils.addJob("unhandled", ["an array", "\u0000"], { runAt: inHours(1) });
  for (let n = 0; n < 40; n++) {
    const spec = { priority: ((n * 7) % 5) - 2, queueName: n % 2 ? `queue ${n % 3}` : undefined };
    await add(`job ${n}`, spec, n % 2 ? "report" : "mail");
  }
  return null;
}

async function duplicate(utils) {
  const spec = { jobKey: "once", jobKeyMode: "unsafe_dedupe" };
  const job = await utils.addJob("mail", { label: "a second one" }, spec);
  return job.payload.label === "unique" ? "refused" : "accepted";
}

(async () => {
  const utils = await makeWorkerUtils(options);
  console.log(JSON.stringify(await { fill, drain, duplicate }[action](utils)));
  process.exit();
})();
