-- The post service. A user needs no row in `users` to post or follow: there is no sign-up.

CREATE TABLE fanline.feed_settings (
    only_row            boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- The posts of an author with this many followers are pulled.
    celebrity_followers integer NOT NULL DEFAULT 50000 CHECK (celebrity_followers > 0),
    chunk_followers     integer NOT NULL DEFAULT 20000 CHECK (chunk_followers > 0),
    timeline_cap        integer NOT NULL DEFAULT 800 CHECK (timeline_cap > 0),
    backfill_posts      integer NOT NULL DEFAULT 200 CHECK (backfill_posts > 0)
);
INSERT INTO fanline.feed_settings DEFAULT VALUES;

CREATE TABLE fanline.users (
    id        bigint PRIMARY KEY,
    verified  boolean NOT NULL DEFAULT false,
    -- False: the user has opted out of push notifications.
    push      boolean NOT NULL DEFAULT true,
    erased_at timestamptz
);
CREATE INDEX users_erased ON fanline.users (id) WHERE erased_at IS NOT NULL;

-- A deleted post keeps its row, without the body, so that no import brings it back.
CREATE TABLE fanline.posts (
    id         bigint PRIMARY KEY,
    author_id  bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    deleted_at timestamptz,
    -- Merged into timelines when they are read, and not fanned out.
    pulled     boolean NOT NULL DEFAULT false,
    body       text NOT NULL
);
-- With `pulled` first, it also lists the authors who have pulled posts.
CREATE INDEX posts_by_author ON fanline.posts (pulled, author_id, id);
CREATE SEQUENCE fanline.post_ids;

CREATE TABLE fanline.idempotency_keys (
    author_id   bigint NOT NULL,
    post_id     bigint NOT NULL,
    used_at     timestamptz NOT NULL DEFAULT now(),
    key         text COLLATE "C" NOT NULL,
    event_id    text NOT NULL,
    fingerprint bytea NOT NULL,
    PRIMARY KEY (author_id, key)
);
CREATE INDEX idempotency_keys_by_age ON fanline.idempotency_keys (used_at);

CREATE TABLE fanline.follows (
    follower_id bigint NOT NULL,
    followee_id bigint NOT NULL,
    -- Null for a follow that was imported without a time.
    created_at  timestamptz DEFAULT now(),
    PRIMARY KEY (followee_id, follower_id)
);
CREATE INDEX follows_by_follower ON fanline.follows (follower_id, followee_id);

CREATE TABLE fanline.follower_counts (
    user_id   bigint PRIMARY KEY,
    followers bigint NOT NULL
) WITH (fillfactor = 50);

-- Follows that are imported and not counted yet. A large file would update most counters in every
-- batch, so they wait here, in sixteen parts by followee, until many batches can share an update.
CREATE TABLE fanline.uncounted_follows (
    part         integer NOT NULL,
    followee_ids bigint[] NOT NULL,
    created_ats  timestamptz[] NOT NULL
);
ALTER TABLE fanline.uncounted_follows
    ALTER followee_ids SET STORAGE EXTERNAL, ALTER created_ats SET STORAGE EXTERNAL;

CREATE TABLE fanline.blocks (
    blocker_id bigint NOT NULL,
    blocked_id bigint NOT NULL,
    PRIMARY KEY (blocker_id, blocked_id)
);
CREATE INDEX blocks_by_blocked ON fanline.blocks (blocked_id);

CREATE TABLE fanline.mutes (
    muter_id bigint NOT NULL,
    muted_id bigint NOT NULL,
    PRIMARY KEY (muter_id, muted_id)
);
CREATE INDEX mutes_by_muted ON fanline.mutes (muted_id);
