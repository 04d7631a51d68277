"""What hand-written queues call their states, columns and tables."""

import re

from qmigrate.translate.queues.job_table import spelled, words

RUNNING = (
    "running processing in_progress active claimed started working executing doing locked picked "
    "reserved sending in_flight"
)
LABELS = {
    "ready": words("pending queued new ready waiting todo created available enqueued unprocessed"),
    "later": words("scheduled delayed"),
    "retry": words("retry retrying retryable"),
    "running": words(RUNNING),
    "done": words(
        "done completed complete succeeded success successful finished processed sent delivered "
        "published"
    ),
    "failed": words("failed error errored failure dead dead_letter discarded"),
    "cancelled": words("cancelled canceled aborted"),
}
SET_ASIDE = words("skipped expired timeout timed_out rejected stopped archived paused draft")

STATUS = words("status state job_status job_state task_status task_state run_status run_state")
WORKER = words(
    "worker_id worker locked_by claimed_by worker_name reserved_by picked_by leased_by lock_owner"
)
LOCKED = words("locked_at claimed_at reserved_at picked_at leased_at acquired_at")
STARTED = words("started_at started_on attempted_at processing_started_at start_time")
DEADLINE = words("locked_until lease_until leased_until lease_expires_at lock_expires_at")
HEARTBEAT = words("heartbeat heartbeat_at last_heartbeat last_heartbeat_at")
UPDATED = words("updated_at updated updated_on modified_at")
ENDED = words("finished_at ended_at finalized_at finished_on end_time")
DONE_AT = words("completed_at completed_on done_at processed_at published_at sent_at delivered_at")
DONE_FLAG = words("done completed processed finished published sent is_done is_processed")
FAILED_AT = words("failed_at discarded_at")
ERROR = words("last_error error error_message error_text failure_reason")
DUE = words(
    "run_at scheduled_at available_at execute_at run_after execute_after start_after "
    "next_attempt_at next_run_at next_retry_at retry_at not_before scheduled_for process_at "
    "visible_at visible_after process_after deliver_at deliver_after send_at send_after"
)
DUE_IN_A_QUEUE = words("due_at due eta")  # elsewhere, a person's deadline
WITHDRAWN = words(
    "deleted_at cancelled_at canceled_at paused_at deleted is_deleted cancelled canceled paused"
)
CREATED = words("queued_at enqueued_at created_at inserted_at created created_on")
PAYLOAD = words("payload args arguments params input handler data job_data message")
PRIORITY = words("priority prio")
ROUTE = words("queue queue_name")
ATTEMPTS = words("attempts attempt attempt_count tries read_ct")
RETRIES = words("retries retry_count num_retries")
MAX_ATTEMPTS = words("max_attempts max_tries max_retries retry_limit")
LASTING = words(  # a row that has one is of use after its run
    "cron cron_expression schedule recurrence interval interval_seconds last_run_at next_run_at "
    "result output response return_value"
)

QUEUE_TABLES = words("job jobs queue queues outbox")
WORK_TABLES = words("task tasks run runs work")  # as often a to-do list or a record
RECORD_TABLES = words("log logs history archive archived audit stats statistics")


def counts_attempts(field: str) -> bool:
    return bool(re.search("attempt|tries|retry|failures|readct", spelled(field)))


def names_a_queue(name_words: list[str]) -> bool:
    return any(word in QUEUE_TABLES for word in name_words[-1:]) or "outbox" in name_words


def state_named(label: object) -> str | None:
    return next((state for state, known in LABELS.items() if spelled(label) in known), None)
