INSERT INTO pending_tasks (payload, status)
SELECT jsonb_build_object('n', n), CASE WHEN n % 7 = 0 THEN 'completed' ELSE 'pending' END
FROM generate_series(1, 40) AS n;

INSERT INTO person_jobs (person_id, payload, status)
SELECT n * 3 % 5, jsonb_build_object('n', n), CASE WHEN n % 7 = 0 THEN 'done' ELSE 'new' END
FROM generate_series(1, 40) AS n;
