-- Packs: many events in one message.

-- How many events of the type may share a message, as the code that was declared last has it.
ALTER TABLE fanline.subscriptions ADD pack_size integer NOT NULL DEFAULT 1;

-- A row goes when a worker has acknowledged its pack, or the accounting has passed it.
CREATE TABLE fanline.packs (
    -- That of its first event's row in the log.
    id           bigint NOT NULL,
    published_at timestamptz NOT NULL DEFAULT now(),
    events       integer NOT NULL,
    vip          boolean NOT NULL,
    consumer     text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, vip, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

-- It returns another type.
DROP FUNCTION IF EXISTS fanline.claim_outbox(timestamptz, timestamptz, integer, integer, text[], text[]);
-- It takes arguments.
DROP FUNCTION IF EXISTS fanline.has_due_rows();
