// A qmigrate queue for Node: runs the commands of `qmigrate explain --json`.
const { randomBytes } = require("node:crypto");
const { BSON } = require("mongodb");

// Puts values in place of the placeholders, which are always whole strings.
function fill(node, values) {
  if (typeof node === "string") return values.has(node) ? values.get(node) : node;
  if (Array.isArray(node)) return node.map((item) => fill(item, values));
  if (node?.constructor !== Object) return node;
  return Object.fromEntries(Object.entries(node).map(([key, item]) => [key, fill(item, values)]));
}

class LeaseLost extends Error {}

class Queue {
  constructor(db, explainedJson, name, worker) {
    const explained = BSON.EJSON.parse(explainedJson);
    const queue = explained.queues[name];
    if (queue.commands.busy_groups) throw new Error(`a claim on ${name} must mind its groups`);
    if (queue.cascades) throw new Error(`ending a job of ${name} needs a cascade`);
    Object.assign(this, { db, worker, phase: explained.phase, commands: queue.commands });
    this.leaseSeconds = queue.lease_seconds;
  }

  // The next job, or null. If this throws, the job may be claimed: leave it to the reaper.
  async claim() {
    const [record] = (await this.#run(this.phase)).cursor.firstBatch;
    if (record && !["none", "live"].includes(record.phase)) return null; // SQL owns the jobs
    const token = randomBytes(12).toString("hex");
    const values = { "<token>": token, "<worker>": this.worker };
    if (BSON.UUID.isValid(this.worker)) values["<worker as uuid>"] = new BSON.UUID(this.worker);
    values["<worker as int>"] = Number(this.worker);
    for (const command of this.commands.paused ?? []) {
      values["<paused>"] = (await this.#run(command)).values;
    }
    for await (const command of this.commands.claim ?? this.#candidateClaims(values)) {
      const { value } = await this.#run(command, values);
      if (value) return { id: value._id, token, document: value };
    }
    return null;
  }

  // Where one command cannot find the next job. A lost race is no reason to stop.
  async *#candidateClaims(values) {
    const { candidates, claim_candidate } = this.commands;
    for (;;) {
      const jobs = (await this.#run(candidates[0], values)).cursor.firstBatch;
      if (!jobs.length) return;
      for (const job of jobs) {
        values["<id>"] = job._id;
        yield claim_candidate[0];
      }
    }
  }

  heartbeat = (job) => this.#asOwner("heartbeat", job);
  complete = (job) => this.#asOwner("complete", job);
  fail = (job, error) => this.#asOwner("fail", job, String(error).slice(0, 200));

  async reap() {
    for (const command of this.commands.reap) await this.#run(command);
  }

  // Tries the step's commands in turn, until one matches the job.
  async #asOwner(step, job, error) {
    const values = { "<id>": job.id, "<token>": job.token, "<error>": error };
    for (const command of this.commands[step]) {
      try {
        if (Number((await this.#run(command, values)).n)) return;
      } catch (refusal) {
        // A unique index refuses the retry when the job's twin already waits. It fails instead.
        if (refusal.code !== 11000 || command === this.commands[step].at(-1)) throw refusal;
      }
    }
    throw new LeaseLost(`job ${job.id} is no longer ours`);
  }

  async #run(command, values = {}) {
    const filled = fill(command, new Map(Object.entries(values)));
    // With useBigInt64, an id above 2^53 comes back exactly.
    const reply = await this.db.command(filled, { useBigInt64: true });
    // A write can fail inside a reply that says ok.
    const failure = reply.writeConcernError ?? reply.writeErrors?.[0];
    if (!failure) return reply;
    throw Object.assign(new Error(`MongoDB error ${failure.code}`), { code: failure.code });
  }
}

module.exports = { Queue, LeaseLost, fill };
