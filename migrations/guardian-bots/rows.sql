-- Generated rows. For another size, first: SET demo.runs = 1000000;
CREATE TEMPORARY TABLE size AS
SELECT runs, greatest(runs / 200, 2) AS users, greatest(runs / 200, 2) * 3 AS bots
FROM (SELECT coalesce(current_setting('demo.runs', true), '20000')::int AS runs) AS wanted;

INSERT INTO users (email, name)
SELECT 'user' || n || '@example.test', CASE WHEN n % 5 > 0 THEN 'User ' || n END
FROM size, generate_series(1, users) AS n;

INSERT INTO bots (user_id, name, config)
SELECT n % users + 1, 'watch-' || n,
       jsonb_build_object('url', 'https://example.test/' || n, 'everySeconds', 30 * (n % 4 + 1))
FROM size, generate_series(1, bots) AS n;

INSERT INTO runs (bot_id, status, attempts, result, cost, error, worker_id,
                  queued_at, started_at, finished_at)
SELECT n % bots + 1,
       (CASE WHEN waiting THEN 'queued' WHEN broke THEN 'failed' ELSE 'done' END)::run_status,
       CASE WHEN waiting THEN 0 WHEN broke THEN 3 ELSE 1 END,
       CASE WHEN NOT (waiting OR broke)
            THEN jsonb_build_object('code', 200, 'seconds', n % 900 / 1000.0) END,
       CASE WHEN NOT waiting THEN n % 700 / 10000.0 END,
       CASE WHEN broke AND NOT waiting THEN 'no answer within 30 s' END,
       CASE WHEN NOT waiting THEN 'worker-' || n % 4 END,
       at,
       CASE WHEN NOT waiting THEN at + interval '40 ms' END,
       CASE WHEN NOT waiting THEN at + interval '900 ms' END
FROM size, generate_series(1, runs) AS n,
     LATERAL (SELECT n > runs * 0.95 AS waiting, n % 25 = 0 AS broke,
                     now() - (runs - n + 1) * interval '1.000037 s' AS at) AS run;

INSERT INTO alerts (bot_id, severity, message, raised_at)
SELECT bot_id, (ARRAY['info', 'warning', 'critical'])[id % 3 + 1], error, finished_at
FROM runs WHERE status = 'failed';

-- Each user has one link that is still good, and one that has just expired.
INSERT INTO magic_links (user_id, token, expires_at)
SELECT id, md5(id || ' ' || minutes), now() + minutes * interval '1 minute'
FROM users, (VALUES (15), (-1)) AS link (minutes);

DROP TABLE size;
ANALYZE;
