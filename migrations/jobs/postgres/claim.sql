UPDATE jobs
SET status = 'running', claimed_at = now(), worker = $1
WHERE id IN (
    SELECT id FROM jobs
    WHERE status = 'pending'
    ORDER BY created_at
    LIMIT 10
    FOR UPDATE SKIP LOCKED
)
RETURNING *;

-- The reaper.
UPDATE jobs
SET status = 'pending', claimed_at = NULL, worker = NULL
WHERE status = 'running' AND claimed_at < now() - interval '15 minutes';
