// Usage: node worker.js MONGODB_URL commands.json QUEUE
const { randomUUID } = require("node:crypto");
const { readFileSync } = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { MongoClient } = require("mongodb");
const { Queue, LeaseLost } = require("./queue.js");

// Your work goes here. Returning completes the job, and throwing fails it.
async function handle(job) {
  console.log(`ran ${job.id}`);
}

async function runOne(queue, job) {
  const beat = () => queue.heartbeat(job).catch(console.error);
  const beating = setInterval(beat, (queue.leaseSeconds * 1000) / 3);
  try {
    await handle(job).then(
      () => queue.complete(job),
      (error) => queue.fail(job, error),
    );
  } catch (error) {
    if (!(error instanceof LeaseLost)) throw error;
    console.error(error.message);
  } finally {
    clearInterval(beating);
  }
}

async function main(url, file, name) {
  const client = await MongoClient.connect(url, { readPreference: "primary" });
  const queue = new Queue(client.db(), readFileSync(file, "utf8"), name, randomUUID());
  let stopping = false;
  for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => (stopping = true));
  while (!stopping) {
    const job = await queue.claim();
    await (job ? runOne(queue, job) : sleep(200));
  }
  await client.close();
}

main(...process.argv.slice(2));
