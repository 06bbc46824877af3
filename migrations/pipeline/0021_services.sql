-- Events from other services and exchanges, and the services that subscribe to this one.

-- The id and type of an event from elsewhere end in its source, as in `order.paid from shop`.
ALTER TABLE fanline.outbox
    DROP CONSTRAINT event_id_is_1_to_128_bytes,
    ADD CONSTRAINT event_id_is_1_to_128_bytes CHECK (
        octet_length(event_id) BETWEEN 1 AND 128
        OR octet_length(event_id) <= 428 AND strpos(event_id, ' from ') > 0),
    DROP CONSTRAINT event_type_is_1_to_255_bytes,
    ADD CONSTRAINT event_type_is_1_to_255_bytes CHECK (
        octet_length(event_type) BETWEEN 1 AND 255
        OR octet_length(event_type) <= 555 AND strpos(event_type, ' from ') > 0);

CREATE TABLE fanline.sources (
    -- A service's name, or `exchange NAME`.
    label      text COLLATE "C" PRIMARY KEY,
    since      timestamptz NOT NULL DEFAULT now(),
    -- An exchange's binding keys beside the subscribed types, and all that have been bound.
    keys       text[] NOT NULL,
    bound      text[] NOT NULL DEFAULT '{}',
    -- The last parcel that was stored. No source knows the first value, so a database that was
    -- made anew is not taken for an old one that has lost everything.
    stored     text NOT NULL DEFAULT gen_random_uuid(),
    stored_at  timestamptz,
    events     bigint NOT NULL DEFAULT 0,
    seen_types text[] NOT NULL DEFAULT '{}',
    -- When a relay last sent a receipt or bound the exchange, and when that last met an answer.
    asked_at   timestamptz,
    heard_at   timestamptz,
    -- There is news for it, so the next receipt need not wait.
    has_news   boolean NOT NULL DEFAULT true,
    problem    text,
    -- Both as of its last answer.
    refused    text[] NOT NULL DEFAULT '{}',
    waiting    bigint
) WITH (fillfactor = 30);

-- A rewind's wish for events from before its consumer subscribed. It goes once it is served.
CREATE TABLE fanline.history_requests (
    id         text PRIMARY KEY DEFAULT gen_random_uuid(),
    source     text COLLATE "C" NOT NULL REFERENCES fanline.sources ON DELETE CASCADE,
    consumer   text COLLATE "C" NOT NULL,
    event_type text COLLATE "C" NOT NULL,
    since      timestamptz NOT NULL,
    until      timestamptz NOT NULL
);

CREATE TABLE fanline.subscribers (
    name          text COLLATE "C" PRIMARY KEY,
    heard_at      timestamptz NOT NULL DEFAULT now(),
    removed_at    timestamptz,
    -- Whether any of its consumers of our events is ordered.
    ordered       boolean NOT NULL,
    -- The parcel that the next one is to follow, and when it was cut.
    last_parcel   text NOT NULL,
    last_cut_at   timestamptz NOT NULL DEFAULT now(),
    -- It has stored the parcels that were cut by this time. These two sum up the later ones.
    stored_until  timestamptz NOT NULL DEFAULT now(),
    events_out    bigint NOT NULL DEFAULT 0,
    bytes_out     bigint NOT NULL DEFAULT 0,
    resent_at     timestamptz NOT NULL DEFAULT '-infinity',
    -- Its requests for history that are served, for as long as it repeats them.
    served        text[] NOT NULL DEFAULT '{}'
) WITH (fillfactor = 30);

CREATE TABLE fanline.subscriber_types (
    subscriber text COLLATE "C" NOT NULL REFERENCES fanline.subscribers ON DELETE CASCADE,
    event_type text COLLATE "C" NOT NULL,
    -- It is owed what was published from then on.
    since      timestamptz NOT NULL,
    -- False if the type may not leave, or the subscriber was removed.
    flowing    boolean NOT NULL,
    -- What was published from then on has yet to be copied from the log to `unsent`.
    fill_from  timestamptz,
    PRIMARY KEY (subscriber, event_type)
);

-- Log rows that a subscriber is owed, and that are in no parcel yet.
CREATE TABLE fanline.unsent (
    published_at timestamptz NOT NULL,
    id           bigint NOT NULL,
    seq          bigint,
    bytes        integer NOT NULL,
    -- Not `vip`, so that the key has the vip lane first.
    is_normal    boolean NOT NULL,
    subscriber   text COLLATE "C" NOT NULL,
    -- The subscriber's consumer that asked for it as history, or '' for all.
    target       text COLLATE "C" NOT NULL,
    event_type   text COLLATE "C" NOT NULL,
    key          text COLLATE "C",
    PRIMARY KEY (subscriber, is_normal, published_at, id, target)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_truncate = false
);
CREATE INDEX unsent_by_key ON fanline.unsent (subscriber, key, seq) WHERE key IS NOT NULL;

-- Log rows that travel together. A subscriber stores a parcel only on top of the one it follows.
CREATE TABLE fanline.parcels (
    cut_at     timestamptz NOT NULL,
    -- The earliest of `times`.
    oldest     timestamptz NOT NULL,
    bytes      integer NOT NULL,
    subscriber text COLLATE "C" NOT NULL REFERENCES fanline.subscribers ON DELETE CASCADE,
    id         text NOT NULL,
    after      text NOT NULL,
    -- The rows' keys. `targets` is null unless one of them has a target.
    times      timestamptz[] NOT NULL,
    ids        bigint[] NOT NULL,
    targets    text[],
    -- A relay's pass has made it, and no sender has taken it yet.
    is_ready   boolean NOT NULL DEFAULT false,
    PRIMARY KEY (subscriber, cut_at)
);
CREATE INDEX parcels_ready ON fanline.parcels (subscriber, cut_at) WHERE is_ready;

-- The start of its names on the broker, once it has used one. A mistyped one would be a new service.
ALTER TABLE fanline.installation ADD prefix text NOT NULL DEFAULT '';

-- The relay that reads from other services and exchanges.
CREATE TABLE fanline.reading_turn (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    holder text NOT NULL,
    until timestamptz NOT NULL
);
