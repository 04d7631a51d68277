-- A batch queue: workers take the oldest pending jobs, ten at a time.
CREATE TABLE jobs (
    id         bigserial PRIMARY KEY,
    payload    jsonb NOT NULL,
    status     text NOT NULL DEFAULT 'pending'
               CHECK (status IN ('pending', 'running', 'done', 'failed')),
    created_at timestamptz NOT NULL DEFAULT now(),
    claimed_at timestamptz,
    worker     text
);

CREATE INDEX jobs_pending ON jobs (created_at) WHERE status = 'pending';

-- Wakes idle workers. On MongoDB a change stream does.
CREATE FUNCTION announce_job() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('jobs', '');
    RETURN NULL;
END $$;

CREATE TRIGGER announce_job AFTER INSERT ON jobs EXECUTE FUNCTION announce_job();
