-- Users own bots; bots have runs and alerts. `runs` is the queue.
CREATE TYPE run_status AS ENUM ('queued', 'running', 'done', 'failed');

CREATE TABLE users (
    id         bigserial PRIMARY KEY,
    email      text NOT NULL UNIQUE,
    name       text,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE bots (
    id         bigserial PRIMARY KEY,
    user_id    bigint NOT NULL REFERENCES users ON DELETE CASCADE,
    name       varchar(80) NOT NULL,
    enabled    boolean NOT NULL DEFAULT true,
    config     jsonb NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (user_id, name)
);

CREATE TABLE runs (
    id          bigserial PRIMARY KEY,
    bot_id      bigint NOT NULL REFERENCES bots ON DELETE CASCADE,
    status      run_status NOT NULL DEFAULT 'queued',
    attempts    smallint NOT NULL DEFAULT 0 CHECK (attempts >= 0),
    result      jsonb,
    cost        numeric(12, 4),
    error       text,
    worker_id   text,
    queued_at   timestamptz NOT NULL DEFAULT now(),
    started_at  timestamptz,
    finished_at timestamptz
);
CREATE INDEX runs_waiting ON runs (queued_at) WHERE status = 'queued';
CREATE INDEX runs_of_bot ON runs (bot_id, queued_at DESC);

CREATE TABLE alerts (
    id        bigserial PRIMARY KEY,
    bot_id    bigint NOT NULL REFERENCES bots ON DELETE CASCADE,
    severity  text NOT NULL CHECK (severity IN ('info', 'warning', 'critical')),
    message   text NOT NULL,
    raised_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE magic_links (
    id          uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    user_id     bigint NOT NULL REFERENCES users ON DELETE CASCADE,
    token       text NOT NULL UNIQUE,
    expires_at  timestamptz NOT NULL DEFAULT now() + interval '15 minutes',
    consumed_at timestamptz
);
