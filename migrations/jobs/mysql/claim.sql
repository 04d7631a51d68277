START TRANSACTION;

SELECT id, payload FROM jobs
WHERE status = 'pending'
ORDER BY id
LIMIT 50
FOR UPDATE SKIP LOCKED;

UPDATE jobs SET status = 'running', claimed_at = NOW(6), worker = ? WHERE id IN (?);

COMMIT;

-- The reaper.
UPDATE jobs
SET status = 'pending', claimed_at = NULL, worker = NULL
WHERE status = 'running' AND claimed_at < NOW(6) - INTERVAL 15 MINUTE;
