-- Several jobs share a millisecond, and their ids run against their times.
INSERT INTO jobs (payload, status, created_at, claimed_at, worker)
SELECT jsonb_build_object('n', n),
       status,
       timestamptz '2026-01-01 00:00Z' + (n * 37 % 101) * interval '300 microseconds',
       CASE WHEN status <> 'pending' THEN now() END,
       CASE WHEN status <> 'pending' THEN 'worker-' || n % 4 END
FROM generate_series(1, 100) AS n,
     LATERAL (SELECT CASE n % 10 WHEN 0 THEN 'done' WHEN 1 THEN 'failed' ELSE 'pending' END)
         AS chosen (status);
