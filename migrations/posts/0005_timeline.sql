-- Stored timelines.

CREATE TABLE fanline.timeline_entries (
    user_id bigint NOT NULL,
    post_id bigint NOT NULL,
    PRIMARY KEY (user_id, post_id)
);

-- A stored timeline is whole only above its floor. From there down, reads go to the authors' posts.
CREATE TABLE fanline.timeline_floors (
    user_id bigint PRIMARY KEY,
    post_id bigint NOT NULL
);
