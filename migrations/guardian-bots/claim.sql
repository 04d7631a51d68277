-- A worker with four free slots runs this four times.
UPDATE runs
SET status = 'running', started_at = now(), worker_id = $1, attempts = attempts + 1
WHERE id = (
    SELECT id FROM runs WHERE status = 'queued' ORDER BY queued_at LIMIT 1 FOR UPDATE SKIP LOCKED
)
RETURNING *;
