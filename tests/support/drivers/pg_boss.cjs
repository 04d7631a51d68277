// pg-boss through its own API: `fill URL`, `drain URL` or `duplicate URL`.
const library = require("pg-boss");
const { setTimeout: sleep } = require("node:timers/promises");

const [action, url] = process.argv.slice(2);
const boss = new (library.PgBoss ?? library)({
  connectionString: url,
  supervise: false,
  schedule: false,
});
const QUEUES = { plain: "standard", short: "short", single: "singleton", stately: "stately" };
const canPause = Boolean(boss.pauseQueue);

const add = (queue, label, options = {}) => boss.send(queue, { label }, options);

async function start(queue, label, options) {
  await add(queue, label, options);
  const [job] = await boss.fetch(queue);
  return job.id;
}

async function fill() {
  for (const [name, policy] of Object.entries(QUEUES)) await boss.createQueue(name, { policy });
  await boss.complete("plain", await start("plain", "completed"), { answer: 42 });
  await boss.fail("plain", await start("plain", "failed", { retryLimit: 0 }), { why: "test" });
  await boss.cancel("plain", await add("plain", "cancelled"));
  await start("plain", "running");
  await boss.fail("plain", await start("plain", "retried", { retryLimit: 2 }));

  await add("plain", "never: later", { startAfter: 3600, priority: 9 });
  await add("plain", "doomed", { priority: 1, retryLimit: 2 });
  await add("plain", "doomed at once", { retryLimit: 0 });
  await add("plain", "throttled", { singletonSeconds: 3600 });
  // Sent together, so that several share a millisecond.
  const priority = (number) => ((number * 7) % 5) - 2;
  await Promise.all(
    Array.from({ length: 40 }, (_, n) => add("plain", `job ${n}`, { priority: priority(n) })),
  );

  await add("short", "unique");
  await add("short", "unique by key", { singletonKey: "key" });
  await start("single", "running alone");
  await add("single", "under another key", { singletonKey: "free" });
  await add("single", "never: its key is running");
  await add("stately", "stately", { singletonKey: "key" });
  await boss.schedule("plain", "0 0 1 1 *");
  if (canPause) {
    await boss.createQueue("paused");
    await add("paused", "never: paused");
    await boss.pauseQueue("paused");
  }
  return null;
}

async function drain() {
  const ran = [];
  for (const queue of [...Object.keys(QUEUES), ...(canPause ? ["paused"] : [])]) {
    let lastJob = Date.now();
    const worker = await boss.work(queue, async ([{ data }]) => {
      ran.push(data.label);
      lastJob = Date.now();
      if (data.label.startsWith("doomed")) throw new Error(data.label);
    });
    // Left alone, a worker waits out its polling interval after each job.
    while (Date.now() - lastJob < 700) {
      boss.notifyWorker(worker);
      await sleep(10);
    }
    await boss.offWork(queue);
  }
  return ran;
}

const duplicate = async () => ((await add("short", "unique")) ? "accepted" : "refused");

(async () => {
  await boss.start();
  console.log(JSON.stringify(await { fill, drain, duplicate }[action]()));
  await boss.stop({ graceful: false });
  process.exit();
})();
