-- Devices, which the post service owns, and deliveries, which the push consumer owns.

CREATE TABLE fanline.devices (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    user_id         bigint NOT NULL,
    provider        text NOT NULL
                    CHECK (provider IN ('webhook', 'webpush', 'ntfy', 'fcm', 'apns')),
    address         text COLLATE "C" NOT NULL CHECK (octet_length(address) BETWEEN 1 AND 2048),
    -- What the provider needs beside the address, secrets included.
    options         jsonb NOT NULL DEFAULT '{}',
    -- The latest registration.
    registered_at   timestamptz NOT NULL DEFAULT now(),
    disabled_at     timestamptz,
    disabled_reason text,
    UNIQUE (user_id, provider, address)
);
-- Planning asks this once for each follower, and needs nothing but the index.
CREATE INDEX devices_enabled ON fanline.devices (user_id, id) WHERE disabled_at IS NULL;

-- A failed send stays 'pending': its event is waiting, or is a dead letter that can be replayed.
CREATE TABLE fanline.push_deliveries (
    post_id    bigint NOT NULL,
    device_id  bigint NOT NULL,
    user_id    bigint NOT NULL,
    author_id  bigint NOT NULL,
    planned_at timestamptz NOT NULL DEFAULT now(),
    settled_at timestamptz,
    state      text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'sent', 'skipped')),
    -- Why it was skipped.
    reason     text,
    PRIMARY KEY (post_id, device_id)
) WITH (fillfactor = 50); -- Every row is updated once, and so stays on its page.
CREATE INDEX push_deliveries_by_user ON fanline.push_deliveries (user_id);
CREATE INDEX push_deliveries_by_author ON fanline.push_deliveries (author_id);
CREATE INDEX push_deliveries_by_age ON fanline.push_deliveries (planned_at);
