-- Two small queues. Any worker may take any pending task.
CREATE TABLE pending_tasks (
    task_id    serial PRIMARY KEY,
    payload    jsonb,
    status     varchar(20) DEFAULT 'pending',
    claimed_by uuid
);

-- A person's jobs have one worker at a time; the other workers skip to the next person.
CREATE TABLE person_jobs (
    id        serial PRIMARY KEY,
    person_id integer NOT NULL,
    payload   jsonb,
    status    varchar(20) NOT NULL DEFAULT 'new'
);
