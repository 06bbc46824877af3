-- Exact counts: per author, per author and hour, and per hour. Hours are in UTC.

CREATE TABLE fanline.author_totals (
    author_id      bigint PRIMARY KEY,
    posts          bigint NOT NULL,
    deletes        bigint NOT NULL,
    follows_gained bigint NOT NULL,
    follows_lost   bigint NOT NULL,
    pushes         bigint NOT NULL
) WITH (fillfactor = 60);

CREATE TABLE fanline.author_hours (
    author_id      bigint NOT NULL,
    hour           timestamptz NOT NULL,
    posts          bigint NOT NULL,
    deletes        bigint NOT NULL,
    follows_gained bigint NOT NULL,
    follows_lost   bigint NOT NULL,
    pushes         bigint NOT NULL,
    PRIMARY KEY (author_id, hour)
) WITH (fillfactor = 85);
CREATE INDEX author_hours_by_hour ON fanline.author_hours USING brin (hour);

-- What has no time, or has lost it by age, is in the hour '-infinity'. `author_hours` leaves it out.
CREATE TABLE fanline.hourly_totals (
    hour           timestamptz PRIMARY KEY,
    posts          bigint NOT NULL,
    deletes        bigint NOT NULL,
    follows_gained bigint NOT NULL,
    follows_lost   bigint NOT NULL,
    pushes         bigint NOT NULL
) WITH (fillfactor = 50);
