WITH next_task AS (
    SELECT task_id FROM pending_tasks
    WHERE status = 'pending'
    ORDER BY task_id
    LIMIT 1
    FOR UPDATE SKIP LOCKED
)
UPDATE pending_tasks AS task
SET status = 'processing', claimed_by = $1
FROM next_task
WHERE task.task_id = next_task.task_id
RETURNING task.*;

-- All the new jobs of the first person whose lock is free.
UPDATE person_jobs
SET status = 'processing'
WHERE status = 'new' AND person_id = (
    SELECT person_id
    FROM (SELECT person_id FROM person_jobs WHERE status = 'new' ORDER BY id) AS waiting
    WHERE pg_try_advisory_xact_lock(person_id)
    LIMIT 1
)
RETURNING *;
