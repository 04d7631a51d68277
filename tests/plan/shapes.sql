-- One of every shape of table, type and rule that a catalog can hold.
CREATE EXTENSION citext;
CREATE EXTENSION hstore;
CREATE SCHEMA billing;
CREATE TYPE state AS ENUM ('queued', 'running', 'done');
CREATE DOMAIN positive AS integer NOT NULL DEFAULT 1 CHECK (VALUE > 0);
CREATE DOMAIN small AS positive CHECK (VALUE < 100);
CREATE TYPE pair AS (at timestamptz, n positive);
CREATE SEQUENCE "ticket%s" START 5 INCREMENT 10;

CREATE TABLE users (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    email citext UNIQUE,
    name varchar(20) NOT NULL DEFAULT 'anon',
    doubled bigint GENERATED ALWAYS AS (id * 2) STORED
);
CREATE TABLE typed (
    id serial PRIMARY KEY, size small, sizes small[], states state[], cost numeric(12, 4),
    hundreds numeric(5, -2), span tstzrange, pair pair, tags hstore, address inet, code char(3)
);
CREATE TABLE "Odd ""näme"" $" (
    "a, b" int, "$x" int, "a.b" int, a_b int, _id int, _exact int, "select" int,
    PRIMARY KEY ("select", "a, b")
);
CREATE TABLE billing.lines (
    "x, y" int, z int, user_id bigint REFERENCES users ON DELETE CASCADE,
    FOREIGN KEY (z, "x, y") REFERENCES "Odd ""näme"" $" ON DELETE SET NULL (z)
);
CREATE TABLE animals (id int PRIMARY KEY, legs int CHECK (legs >= 0));
CREATE TABLE dogs (breed text) INHERITS (animals);

CREATE TABLE events (id int NOT NULL, region text NOT NULL, day date NOT NULL, token text)
    PARTITION BY LIST (region);
CREATE TABLE events_eu PARTITION OF events FOR VALUES IN ('eu') PARTITION BY RANGE (day);
CREATE TABLE billing.events_eu_old PARTITION OF events_eu (PRIMARY KEY (id))
    FOR VALUES FROM (MINVALUE) TO ('2026-01-01');
CREATE TABLE events_us PARTITION OF events (PRIMARY KEY (id)) FOR VALUES IN ('us');
CREATE INDEX events_by_day ON events (day DESC);
CREATE UNIQUE INDEX us_token ON events_us (token);
CREATE UNIQUE INDEX everywhere_1 ON billing.events_eu_old (region, day, token);
CREATE UNIQUE INDEX everywhere_2 ON events_us (region, day, token);

CREATE TABLE bookings (during tstzrange, EXCLUDE USING gist (during WITH &&));
CREATE TABLE owned (id int);
ALTER EXTENSION hstore ADD TABLE owned;
CREATE VIEW names AS SELECT name FROM users;
CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM users;
CREATE FOREIGN DATA WRAPPER nowhere;
CREATE SERVER nowhere FOREIGN DATA WRAPPER nowhere;
CREATE FOREIGN TABLE remote (id int) SERVER nowhere;
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN NEW.name = trim(NEW.name); RETURN NEW; END $$;
CREATE TRIGGER stamp BEFORE INSERT ON users FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE FUNCTION answer() RETURNS int RETURN 42;
CREATE RULE keep AS ON DELETE TO bookings DO INSTEAD NOTHING;
ALTER TABLE typed ENABLE ROW LEVEL SECURITY;
CREATE POLICY mine ON typed USING (id > 0);
