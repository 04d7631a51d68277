"""Tables to copy. Each makes the table `t` with {rows} rows; the number is its usual size."""

_SERIES = "FROM generate_series(1, {rows}) AS n"
_WIDE_CELLS = (
    "n + {0}",
    "'value ' || n % {0}",
    "n % {0} = 0",
    "now() - n * {0} * interval '1.7 ms'",
    "n / {0}.0::float8",
)

SHAPES = {
    "runs": (
        1_000_000,
        f"""
        CREATE TYPE state AS ENUM ('queued', 'running', 'done', 'failed');
        CREATE TABLE t AS SELECT
            n::bigint AS id, (n % 9973)::bigint AS bot_id, md5((n % 997)::text)::uuid AS owner_id,
            (CASE WHEN waiting THEN 'queued' WHEN broke THEN 'failed' ELSE 'done' END)::state AS
                status,
            n % 5 AS priority, (n % 3)::smallint AS attempts,
            jsonb_build_object('kind', 'probe', 'url', 'https://example.test/x/' || n, 'n', n,
                'limits', jsonb_build_object('seconds', 30, 'again', true, 'share', 0.75),
                'labels', jsonb_build_array('p', 'q' || n % 9)) AS payload,
            (n % 99991 / 100.0)::numeric(12, 4) AS cost,
            CASE WHEN NOT waiting THEN 'worker-' || n % 16 END AS worker,
            CASE WHEN broke THEN 'no answer in time: ' || md5(n::text) END AS error,
            at AS queued_at,
            CASE WHEN NOT waiting THEN at + interval '1 s' END AS started_at,
            CASE WHEN NOT waiting THEN at + interval '4 s' END AS finished_at
        {_SERIES}, LATERAL (SELECT n % 20 = 7 AS waiting, n % 20 = 8 AS broke,
            timestamptz '2026-03-01Z' + n * interval '0.900377 s' AS at) AS run;
        ALTER TABLE t ADD PRIMARY KEY (id)
        """,
    ),
    "narrow": (
        3_000_000,
        f"CREATE TABLE t (id bigint PRIMARY KEY, n int); INSERT INTO t SELECT n, n % 77 {_SERIES}",
    ),
    "100 columns": (
        300_000,
        "CREATE TABLE t AS SELECT n AS id, "
        + ", ".join(f"{_WIDE_CELLS[k % 5].format(k)} AS c{k}" for k in range(1, 100))
        + f" {_SERIES}; ALTER TABLE t ADD PRIMARY KEY (id)",
    ),
    "50 KB JSON": (
        8_000,
        f"""
        CREATE TABLE t (id int PRIMARY KEY, payload jsonb);
        INSERT INTO t SELECT n, (
            SELECT jsonb_agg(jsonb_build_object('line', k, 'sku', md5((n * k)::text),
                'price', k % 400 / 4.0::float8, 'note', 'ships from depot ' || k % 13, 'taxed',
                    k % 2 = 0))
            FROM generate_series(1, 410) AS k) {_SERIES}
        """,
    ),
    "UUID keys": (
        1_500_000,
        f"""
        CREATE TABLE t (id uuid PRIMARY KEY, account uuid, name text, made timestamptz);
        INSERT INTO t SELECT md5(n::text)::uuid, md5((n % 5000)::text)::uuid, 'item ' || n,
                             now() - n * interval '1.37 ms' {_SERIES}
        """,
    ),
    "composite keys": (
        1_500_000,
        f"""
        CREATE TABLE t (queue text, id bigint, state text, made timestamptz, PRIMARY KEY (queue,
            id));
        INSERT INTO t SELECT 'queue-' || n % 8, n, 'done', now() - n * interval '1.37 ms' {_SERIES}
        """,
    ),
    "arrays, decimals": (
        1_000_000,
        f"""
        CREATE TABLE t (id int PRIMARY KEY, tags text[], counts int[], total numeric,
            parts numeric(9, 2)[]);
        INSERT INTO t SELECT n, ARRAY['a', 'b' || n % 9, 'c'], ARRAY[n, n % 7, 3, 4],
            round(n / 7.0, 6),
                             ARRAY[n / 100.0, 1.5] {_SERIES}
        """,
    ),
}

SMALL_TABLE = """
    CREATE TABLE t{0} (id int PRIMARY KEY, name text NOT NULL UNIQUE, made timestamptz);
    INSERT INTO t{0} SELECT n, 'row ' || n, now() FROM generate_series(1, 20) AS n
"""
