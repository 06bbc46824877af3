-- The post service. A user needs no row in `users` to post or follow: there is no sign-up.

CREATE TABLE fanline.users (
    id        bigint PRIMARY KEY,
    verified  boolean NOT NULL DEFAULT false,
    -- False: the user has opted out of push notifications.
    push      boolean NOT NULL DEFAULT true,
    erased_at timestamptz
);

CREATE TABLE fanline.posts (
    id         bigint PRIMARY KEY,
    author_id  bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    deleted_at timestamptz,
    -- Merged into timelines when they are read, and not fanned out.
    pulled     boolean NOT NULL DEFAULT false,
    body       text NOT NULL
);

CREATE TABLE fanline.follows (
    follower_id bigint NOT NULL,
    followee_id bigint NOT NULL,
    PRIMARY KEY (followee_id, follower_id)
);

CREATE TABLE fanline.blocks (
    blocker_id bigint NOT NULL,
    blocked_id bigint NOT NULL,
    PRIMARY KEY (blocker_id, blocked_id)
);

CREATE TABLE fanline.mutes (
    muter_id bigint NOT NULL,
    muted_id bigint NOT NULL,
    PRIMARY KEY (muter_id, muted_id)
);
