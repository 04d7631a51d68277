-- A batch queue: workers take the pending jobs with the lowest ids, fifty at a time.
CREATE TABLE jobs (
    id         bigint unsigned NOT NULL AUTO_INCREMENT PRIMARY KEY,
    payload    json NOT NULL,
    status     enum('pending', 'running', 'done', 'failed') NOT NULL DEFAULT 'pending',
    created_at timestamp(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6),
    claimed_at timestamp(6) NULL,
    worker     varchar(100),
    INDEX jobs_status (status, id)
) ENGINE = InnoDB;
