-- All that writes `posts` and `idempotency_keys`.

-- Why this cannot be a post, or null. The limit on ids leaves room for generated ones above them.
CREATE OR REPLACE FUNCTION fanline.post_fault(id bigint, body text, created_at timestamptz)
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN id NOT BETWEEN 0 AND 9000000000000000000
            THEN 'a post id must be from 0 to 9000000000000000000'
        WHEN body IS NULL THEN 'the body is missing'
        WHEN length(body) > 10000 THEN 'the body is longer than 10,000 characters'
        WHEN created_at NOT BETWEEN '1970-01-01Z' AND '9999-01-01Z'
            THEN 'the time must be in the years 1970 to 9998'
    END
$$;

CREATE OR REPLACE FUNCTION fanline.next_post_id() RETURNS bigint LANGUAGE plpgsql
SET enable_sort = off SET jit = off AS $$
DECLARE
    drawn bigint;
    highest bigint;
BEGIN
    -- The snapshot precedes the draw, so only an id that a caller chose can be the higher one.
    SELECT nextval('fanline.post_ids'), (SELECT id FROM fanline.posts ORDER BY id DESC LIMIT 1)
    INTO drawn, highest;
    RETURN CASE WHEN drawn <= highest THEN setval('fanline.post_ids', highest + 1) ELSE drawn END;
END
$$;

-- `create_post`, with all that the HTTP route answers.
CREATE OR REPLACE FUNCTION fanline.submit_post(
    author_id bigint, body text, id bigint, created_at timestamptz, idempotency_key text,
    OUT post_id bigint, OUT posted_at timestamptz, OUT event_id text
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    fault text := fanline.post_fault(id, body, created_at);
    fingerprint bytea;
    same_request boolean;
    author fanline.users;
    emitted integer;
BEGIN
    IF fault IS NOT NULL THEN
        PERFORM fanline.refuse(422, format('The post is refused: %s.', fault));
    ELSIF length(idempotency_key) NOT BETWEEN 1 AND 255 THEN
        PERFORM fanline.refuse(422, 'An idempotency key has 1 to 255 characters.');
    END IF;
    -- One probe gives the lane, and shows whether `require_user` has anything to add to its lock.
    PERFORM pg_advisory_xact_lock_shared(fanline.user_lock(author_id));
    SELECT * INTO author FROM fanline.users known WHERE known.id = author_id;
    IF (author_id >= 0 AND author.erased_at IS NULL) IS NOT TRUE
        OR current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM fanline.require_user(author_id);
    END IF;
    post_id := coalesce(id, fanline.next_post_id());
    posted_at := coalesce(created_at, clock_timestamp());
    event_id := fanline.uuid7();

    IF idempotency_key IS NOT NULL THEN
        fingerprint := sha256(
            convert_to(format('%s %s %s', id, extract(epoch FROM created_at), body), 'UTF8'));
        -- A concurrent repeat waits here. The idle update keeps the key from expiring meanwhile.
        INSERT INTO fanline.idempotency_keys AS used (author_id, key, post_id, event_id, fingerprint)
        VALUES (author_id, idempotency_key, post_id, event_id, fingerprint)
        ON CONFLICT ON CONSTRAINT idempotency_keys_pkey DO UPDATE SET key = used.key WHERE false;
        IF NOT FOUND THEN
            SELECT used.post_id, (SELECT post.created_at FROM fanline.posts post
                                  WHERE post.id = used.post_id),
                   used.event_id, used.fingerprint = fingerprint
            INTO STRICT post_id, posted_at, event_id, same_request
            FROM fanline.idempotency_keys used
            WHERE used.author_id = author_id AND used.key = idempotency_key;
            IF NOT same_request THEN
                PERFORM fanline.refuse(
                    422, 'This idempotency key was used for a different post. Send a new key.');
            END IF;
            RETURN;
        END IF;
    END IF;

    LOOP
        INSERT INTO fanline.posts (id, author_id, created_at, pulled, body)
        VALUES (post_id, author_id, posted_at,
                EXISTS (SELECT FROM fanline.celebrities WHERE user_id = author_id), body)
        ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
        IF id IS NOT NULL THEN
            PERFORM fanline.refuse(
                409, format('The post id %s is taken. Send another, or none.', id));
        END IF;
        -- Another caller chose the id that was drawn.
        post_id := fanline.next_post_id();
        UPDATE fanline.idempotency_keys used SET post_id = post_id
        WHERE used.author_id = author_id AND used.key = idempotency_key;
    END LOOP;

    -- Unlike PERFORM, an assignment without a subquery does not start the executor.
    emitted := fanline.emit_many(
        'post.created',
        ARRAY[json_strip_nulls(json_build_object(
            'post_id', post_id::text, 'author_id', author_id::text,
            'created_at', to_char(created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')))],
        ARRAY[event_id], vip => author.verified IS TRUE,
        occurred_at => CASE WHEN created_at IS NULL THEN posted_at END);
END
$$;

-- Returns the post's id.
CREATE OR REPLACE FUNCTION fanline.create_post(
    author_id bigint, body text, id bigint DEFAULT NULL, created_at timestamptz DEFAULT NULL,
    idempotency_key text DEFAULT NULL
) RETURNS bigint LANGUAGE sql AS $$
    SELECT (fanline.submit_post(author_id, body, id, created_at, idempotency_key)).post_id
$$;

-- Whether a post has to wait. A repeat of one that was stored gets its answer all the same.
CREATE OR REPLACE FUNCTION fanline.sheds_post(author bigint, idempotency_key text) RETURNS boolean
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM fanline.shedding WHERE only_row AND level = 3 AND until > now()) THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM fanline.users WHERE id = author AND verified)
       AND NOT EXISTS (
           SELECT FROM fanline.idempotency_keys WHERE author_id = author AND key = idempotency_key);
END
$$;

-- `submit_post` for a JSON array of posts. One that is shed, refused or held up by a lock gives
-- nulls and leaves no trace, so that it delays no other and its caller can send it alone.
CREATE OR REPLACE FUNCTION fanline.submit_posts(posts json)
RETURNS TABLE (post_id bigint, posted_at timestamptz, event_id text) LANGUAGE plpgsql
SET lock_timeout = '10ms' AS $$
DECLARE
    given record;
BEGIN
    FOR given IN SELECT * FROM json_to_recordset(posts)
        AS (author_id bigint, body text, id bigint, created_at timestamptz, key text)
    LOOP
        BEGIN
            SELECT * INTO post_id, posted_at, event_id
            FROM fanline.submit_post(given.author_id, given.body, given.id, given.created_at, given.key)
            WHERE NOT fanline.sheds_post(given.author_id, given.key);
        EXCEPTION WHEN OTHERS THEN
            SELECT NULL, NULL, NULL INTO post_id, posted_at, event_id;
        END;
        RETURN NEXT;
    END LOOP;
END
$$;

-- Returns whether there was such a post to delete.
CREATE OR REPLACE FUNCTION fanline.delete_post(post_id bigint) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    author bigint;
BEGIN
    UPDATE fanline.posts SET deleted_at = now(), body = ''
    WHERE id = post_id AND deleted_at IS NULL RETURNING author_id INTO author;
    IF FOUND THEN
        PERFORM fanline.emit_many(
            'post.deleted', ARRAY[json_build_object('post_id', post_id::text, 'author_id', author::text)],
            vip => EXISTS (SELECT FROM fanline.users WHERE id = author AND verified));
    END IF;
    RETURN author IS NOT NULL;
END
$$;

CREATE OR REPLACE FUNCTION fanline.delete_posts_of(author bigint) RETURNS void LANGUAGE sql AS $$
    DELETE FROM fanline.idempotency_keys WHERE author_id = author;
    -- Moves the sequence past the posts' ids, so that none is given out again.
    SELECT fanline.next_post_id();
    DELETE FROM fanline.posts WHERE pulled IN (false, true) AND author_id = author
$$;

CREATE OR REPLACE FUNCTION fanline.import_posts(
    ids bigint[], author_ids bigint[], bodies text[], created_ats timestamptz[]
) RETURNS TABLE (row_number bigint, verdict text) LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET work_mem = '64MB' SET jit = off AS $$
DECLARE
    erased bigint[] := fanline.erased_among(author_ids);
    taken CONSTANT text := 'a different post has this id';
    new record;
BEGIN
    WITH checked AS (
        SELECT *, coalesce(
            CASE WHEN post IS NULL THEN 'the post id is missing' END,
            fanline.user_fault(author, erased), fanline.post_fault(post, words, at)) AS fault
        FROM unnest(ids, author_ids, bodies, created_ats)
             WITH ORDINALITY given (post, author, words, at, place)
    ), given AS MATERIALIZED (
        SELECT post, author, words, at, place, coalesce(
            fault,
            (SELECT CASE WHEN author_id = author AND (body = words OR deleted_at IS NOT NULL)
                        THEN 'duplicate' ELSE taken END
             FROM fanline.posts WHERE id = post),
            CASE
                WHEN row_number() OVER same_id = 1 THEN NULL
                WHEN author = first_value(author) OVER same_id
                 AND words = first_value(words) OVER same_id THEN 'duplicate'
                ELSE taken
            END) AS fault
        FROM checked WINDOW same_id AS (PARTITION BY post, fault IS NULL ORDER BY place)
    ), added AS (
        INSERT INTO fanline.posts (id, author_id, created_at, pulled, body)
        SELECT post, author, coalesce(at, now()),
               EXISTS (SELECT FROM fanline.celebrities WHERE user_id = author OFFSET 0), words
        FROM given WHERE fault IS NULL ON CONFLICT DO NOTHING RETURNING id, author_id, created_at
    )
    SELECT * INTO new
    FROM (SELECT array_agg(id) AS posts, array_agg(author_id) AS authors,
                 array_agg(created_at) AS times, count(*)::integer AS size FROM added) imported,
         (SELECT array_agg(place) AS places, array_agg(coalesce(fault, 'duplicate')) AS verdicts
          FROM given WHERE fault IS NOT NULL OR post NOT IN (SELECT id FROM added)) left_out;

    IF new.size > 0 THEN
        PERFORM fanline.count_activity(
            new.authors, new.times, array_fill('posts'::text, ARRAY[new.size]));
        PERFORM fanline.fan_out_imported(new.posts);
    END IF;
    RETURN QUERY SELECT * FROM unnest(new.places, new.verdicts) ORDER BY 1;
END
$$;

-- Posts that were imported before their author became a celebrity must not be copied to everybody.
CREATE OR REPLACE FUNCTION fanline.pull_posts_of(author_ids bigint[]) RETURNS void
LANGUAGE sql AS $$
    UPDATE fanline.posts SET pulled = true WHERE NOT pulled AND author_id = ANY (ARRAY(
        SELECT id FROM (SELECT DISTINCT unnest(author_ids)) author (id)
        WHERE EXISTS (SELECT FROM fanline.celebrities WHERE user_id = id OFFSET 0)))
$$;

-- Returns how many it removed. Call it again while that is `at_most`.
CREATE OR REPLACE FUNCTION fanline.expire_idempotency_keys(
    older_than interval DEFAULT '24 hours', at_most integer DEFAULT 10000
) RETURNS bigint LANGUAGE sql AS $$
    WITH expired AS (
        DELETE FROM fanline.idempotency_keys WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM fanline.idempotency_keys WHERE used_at < now() - older_than
            ORDER BY used_at LIMIT at_most FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT count(*) FROM expired
$$;
