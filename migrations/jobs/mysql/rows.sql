INSERT INTO jobs (payload, status, claimed_at, worker)
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 100)
SELECT JSON_OBJECT('n', n),
       CASE MOD(n, 10) WHEN 0 THEN 'done' WHEN 1 THEN 'failed' ELSE 'pending' END,
       CASE WHEN MOD(n, 10) < 2 THEN NOW(6) END,
       CASE WHEN MOD(n, 10) < 2 THEN CONCAT('worker-', MOD(n, 4)) END
FROM numbers;
