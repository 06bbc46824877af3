-- Jobs of different consumers may have one name. `jobs.name` and `job_runs.job` hold that name for
-- the first of them, and CONSUMER:NAME for the others, so their runs and event ids stay apart.

CREATE FUNCTION fanline.job_event_type(job text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'fanline.job.' || split_part(job, ':', -1)
$$;

-- Two long names together would not fit in an event's id.
CREATE OR REPLACE FUNCTION fanline.job_event_id(job text, tick timestamptz, step integer)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat_ws(':', 'job', CASE WHEN length(job) > 80 THEN left(job, 48) || md5(job) ELSE job END,
                     to_char(tick AT TIME ZONE 'UTC', 'YYYYMMDD"T"HH24MISS"Z"'), nullif(step, 0))
$$;

-- By the vip lane, so that a consumer's backlog does not make its jobs late. A `suffix` gives the
-- step a new event, after which a worker skips its earlier one.
DROP FUNCTION fanline.queue_job_step;
CREATE FUNCTION fanline.queue_job_step(of_job text, at_tick timestamptz, suffix text DEFAULT '')
RETURNS void LANGUAGE sql AS $$
    WITH run AS (
        UPDATE fanline.job_runs
        SET status = 'queued', event_id = fanline.job_event_id(job, tick, step) || suffix,
            changed_at = clock_timestamp()
        WHERE job = of_job AND tick = at_tick RETURNING *
    )
    INSERT INTO fanline.outbox (event_id, event_type, payload, target, vip)
    SELECT event_id, fanline.job_event_type(job),
           json_build_object('job', job, 'tick', tick, 'step', step), consumer, true
    FROM run
$$;

CREATE OR REPLACE FUNCTION fanline.finish_job_step(of_event text, saved json, continues boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    run fanline.job_runs;
BEGIN
    -- The commit is next. A worker that freezes before it must not keep every job waiting.
    SET LOCAL idle_in_transaction_session_timeout = '20s';
    PERFORM fanline.lock_jobs();
    UPDATE fanline.job_runs
    SET checkpoint = saved, error = NULL, changed_at = clock_timestamp(),
        step = step + continues::integer, has_turn = has_turn AND continues,
        status = CASE WHEN continues THEN 'queued' ELSE 'succeeded' END,
        finished_at = CASE WHEN NOT continues THEN clock_timestamp() END
    WHERE event_id = of_event AND status <> 'succeeded'
    RETURNING * INTO run;
    IF NOT FOUND THEN
        -- Only a transactional job has written by now, and its work must not commit twice.
        IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
            RAISE serialization_failure USING MESSAGE = 'Another consumer has taken this run over.';
        END IF;
        RETURN;
    END IF;
    IF continues THEN PERFORM fanline.queue_job_step(run.job, run.tick); END IF;
    PERFORM fanline.advance_jobs(run.tick);
END
$$;

-- Makes unfinished runs follow the code, since a run that no worker can do would hold up its job
-- and its children for ever. The arguments are those of the calling scheduler's app.
CREATE FUNCTION fanline.mend_stranded_job_runs(app_consumers text[], app_jobs text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    run fanline.job_runs;
BEGIN
    PERFORM fanline.lock_jobs();
    -- The job has moved to another consumer. A call that is under way ends first.
    FOR run IN
        UPDATE fanline.job_runs moved SET consumer = known.consumer FROM fanline.jobs known
        WHERE known.name = job AND known.consumer <> moved.consumer
          AND status IN ('waiting', 'queued', 'retrying') AND NOT EXISTS (
              SELECT FROM fanline.jobs
              WHERE consumer = moved.consumer
                AND fanline.job_event_type(name) = fanline.job_event_type(job))
        RETURNING moved.*
    LOOP
        IF run.status <> 'waiting' THEN
            PERFORM fanline.queue_job_step(
                run.job, run.tick, '+' || left(gen_random_uuid()::text, 8));
        END IF;
    END LOOP;

    -- The job has left its consumer's code, and no other scheduler still has it.
    FOR run IN
        UPDATE fanline.job_runs removed
        SET status = 'discarded', has_turn = false, error = 'Its job was removed.',
            finished_at = clock_timestamp(), changed_at = clock_timestamp()
        FROM fanline.jobs known
        WHERE known.name = job AND known.consumer = ANY(app_consumers) AND job <> ALL(app_jobs)
          AND status IN ('waiting', 'queued', 'retrying') AND planned_until IS NOT NULL
          AND seen_at < now() - interval '5 minutes'
        RETURNING removed.*
    LOOP
        PERFORM fanline.advance_jobs(run.tick);
    END LOOP;
END
$$;
