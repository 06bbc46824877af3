-- Scheduled jobs. Each change of state is one statement, so a frozen scheduler holds no lock.

-- The only source of ticks. Tests and benchmarks replace it, to set the time or speed it up.
CREATE OR REPLACE FUNCTION fanline.job_clock(OUT now timestamptz, OUT speed float8) LANGUAGE sql
AS $$
    SELECT clock_timestamp(), 1::float8
$$;

-- Changes take turns: of two parents that end together, the second must see the first.
CREATE OR REPLACE FUNCTION fanline.lock_jobs() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('jobs'))
$$;

-- Two long names together would not fit in an event's id.
CREATE OR REPLACE FUNCTION fanline.job_event_id(job text, tick timestamptz, step integer)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat_ws(':', 'job', CASE WHEN length(job) > 80 THEN left(job, 48) || md5(job) ELSE job END,
                     to_char(tick AT TIME ZONE 'UTC', 'YYYYMMDD"T"HH24MISS"Z"'), nullif(step, 0))
$$;

-- Jobs of different consumers may have one name. `jobs.name` and `job_runs.job` hold that name for
-- the first of them, and CONSUMER:NAME for the others, so their runs and event ids stay apart.
CREATE OR REPLACE FUNCTION fanline.job_event_type(job text) RETURNS text LANGUAGE sql IMMUTABLE
AS $$
    SELECT 'fanline.job.' || split_part(job, ':', -1)
$$;

-- By the vip lane, so that a consumer's backlog does not make its jobs late. A `suffix` gives the
-- step a new event, after which a worker skips its earlier one.
CREATE OR REPLACE FUNCTION fanline.queue_job_step(of_job text, at_tick timestamptz, suffix text DEFAULT '')
RETURNS void LANGUAGE sql AS $$
    WITH run AS (
        UPDATE fanline.job_runs
        SET status = 'queued', event_id = fanline.job_event_id(job, tick, step) || suffix,
            changed_at = clock_timestamp()
        WHERE job = of_job AND tick = at_tick RETURNING *
    )
    SELECT fanline.emit_many(
        fanline.job_event_type(job), ARRAY[json_build_object('job', job, 'tick', tick, 'step', step)],
        ARRAY[event_id], target => consumer, vip => true)
    FROM run
$$;

-- Passes a change at one tick down to the children, then queues whatever may begin.
CREATE OR REPLACE FUNCTION fanline.advance_jobs(at_tick timestamptz) RETURNS void LANGUAGE plpgsql
AS $$
BEGIN
    LOOP
        UPDATE fanline.job_runs child
        SET status = verdict.status, error = verdict.error, changed_at = clock_timestamp(),
            finished_at = CASE WHEN verdict.status = 'skipped' THEN clock_timestamp() END
        FROM (
            SELECT run.job, coalesce(worst.passed_down, 'waiting') AS status, worst.error
            FROM fanline.job_runs run
            LEFT JOIN LATERAL (
                SELECT CASE WHEN status IN ('failed', 'held') THEN 'held' ELSE 'skipped' END
                           AS passed_down,
                       format('Its parent %s has the status %s.', job, status) AS error
                FROM fanline.job_runs
                WHERE job = ANY(run.parents) AND tick = at_tick
                  AND status IN ('failed', 'held', 'discarded', 'skipped')
                ORDER BY passed_down DESC, job LIMIT 1
            ) worst ON true
            WHERE run.tick = at_tick AND run.status IN ('waiting', 'held')
        ) verdict
        WHERE child.job = verdict.job AND child.tick = at_tick
          AND (child.status, child.error) IS DISTINCT FROM (verdict.status, verdict.error);
        EXIT WHEN NOT FOUND;
    END LOOP;

    PERFORM fanline.queue_job_step(known.name, ready.tick)
    FROM fanline.jobs known, LATERAL (
        SELECT tick FROM fanline.job_runs run
        WHERE job = known.name AND status = 'waiting' AND cardinality(parents) = (
            SELECT count(*) FROM fanline.job_runs
            WHERE job = ANY(run.parents) AND tick = run.tick AND status = 'succeeded')
        ORDER BY tick LIMIT 1
    ) ready
    WHERE NOT EXISTS (
        SELECT FROM fanline.job_runs
        WHERE job = known.name AND status IN ('queued', 'running', 'retrying'));
END
$$;

-- False if another scheduler was quicker. `needed` are the ancestors that might pass the tick over.
CREATE OR REPLACE FUNCTION fanline.plan_job_tick(
    of_job text, was_planned_until timestamptz, first_due timestamptz, at_tick timestamptz,
    needed text[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM fanline.lock_jobs();
    UPDATE fanline.jobs SET planned_until = at_tick
    WHERE name = of_job AND planned_until = was_planned_until;
    IF NOT FOUND THEN RETURN false; END IF;

    INSERT INTO fanline.job_runs (job, tick, consumer, parents)
    SELECT name, at_tick, consumer, parents FROM fanline.jobs WHERE name = ANY(of_job || needed)
    ON CONFLICT (job, tick) DO NOTHING;
    UPDATE fanline.job_runs SET missed_since = first_due
    WHERE job = of_job AND tick = at_tick AND first_due < at_tick;
    PERFORM fanline.advance_jobs(at_tick);
    RETURN true;
END
$$;

-- Without a tick, the run stands alone, at the first second from now that the job has no run for.
CREATE OR REPLACE FUNCTION fanline.request_job_run(of_job text, wanted timestamptz)
RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    at_tick timestamptz := coalesce(wanted, date_trunc('second', (fanline.job_clock()).now));
BEGIN
    PERFORM fanline.lock_jobs();
    WHILE wanted IS NULL AND EXISTS (
        SELECT FROM fanline.job_runs WHERE job = of_job AND tick = at_tick
    ) LOOP
        at_tick := at_tick + interval '1 second';
    END LOOP;
    INSERT INTO fanline.job_runs AS run (job, tick, consumer, parents, manual)
    SELECT name, at_tick, consumer, CASE WHEN wanted IS NULL THEN '{}' ELSE parents END, true
    FROM fanline.jobs WHERE name = of_job
    ON CONFLICT (job, tick) DO UPDATE SET status = 'waiting', finished_at = NULL
    WHERE run.status = 'skipped';
    PERFORM fanline.advance_jobs(at_tick);
    RETURN at_tick;
END
$$;

-- The verdict is 'run', 'busy' (another run has the turn) or 'over' (a late copy of a done step).
CREATE OR REPLACE FUNCTION fanline.start_job_step(
    of_event text, on_host text, in_pid integer, OUT verdict text,
    OUT at_tick timestamptz, OUT at_step integer, OUT attempt integer, OUT saved json
) LANGUAGE plpgsql AS $$
DECLARE
    run fanline.job_runs;
BEGIN
    PERFORM fanline.lock_jobs();
    SELECT * INTO run FROM fanline.job_runs WHERE event_id = of_event AND status <> 'succeeded';
    IF NOT FOUND OR EXISTS (
        SELECT FROM fanline.inbox WHERE consumer = run.consumer AND event_id = of_event
    ) THEN
        verdict := 'over';
    ELSIF EXISTS (
        SELECT FROM fanline.job_runs WHERE job = run.job AND has_turn AND tick <> run.tick
    ) THEN
        verdict := 'busy';
    ELSE
        UPDATE fanline.job_runs
        SET status = 'running', has_turn = true, attempts = attempts + 1, host = on_host,
            pid = in_pid, started_at = coalesce(started_at, clock_timestamp()), finished_at = NULL,
            changed_at = clock_timestamp()
        WHERE event_id = of_event
        RETURNING 'run', tick, step, attempts, checkpoint
        INTO verdict, at_tick, at_step, attempt, saved;
        IF run.status = 'failed' THEN PERFORM fanline.advance_jobs(run.tick); END IF;
    END IF;
END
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

-- A run follows its dead letter, whichever process or command changes that.
CREATE OR REPLACE FUNCTION fanline.follow_dead_letter() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    new_status text := CASE NEW.state
        WHEN 'open' THEN 'failed' WHEN 'replayed' THEN 'queued' WHEN 'discarded' THEN 'discarded'
    END;
    at_tick timestamptz;
BEGIN
    IF new_status IS NULL THEN RETURN NULL; END IF;
    PERFORM fanline.lock_jobs();
    UPDATE fanline.job_runs
    SET status = new_status, has_turn = false, changed_at = clock_timestamp(),
        finished_at = CASE WHEN new_status <> 'queued' THEN clock_timestamp() END,
        error = concat_ws(': ', NEW.reason, nullif(NEW.error_type, ''), left(NEW.error, 1000))
    WHERE event_id = NEW.event_id AND consumer = NEW.consumer AND status <> 'succeeded'
      AND (new_status <> 'queued' OR status IN ('failed', 'discarded'))
    RETURNING tick INTO at_tick;
    IF FOUND THEN PERFORM fanline.advance_jobs(at_tick); END IF;
    RETURN NULL;
END
$$;
CREATE OR REPLACE TRIGGER job_run_follows AFTER INSERT OR UPDATE OF state ON fanline.dead_letters
    FOR EACH ROW WHEN (starts_with(NEW.event_type, 'fanline.job.'))
    EXECUTE FUNCTION fanline.follow_dead_letter();

-- Records what no handler and no dead letter reports. A run that no worker can do would hold up
-- its job and its children for ever. The arguments are those of the calling scheduler's app.
CREATE OR REPLACE FUNCTION fanline.mend_job_runs(
    app_consumers text[] DEFAULT '{}', app_jobs text[] DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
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
        CONTINUE WHEN run.status = 'waiting';
        PERFORM fanline.queue_job_step(run.job, run.tick, '+' || left(gen_random_uuid()::text, 8));
    END LOOP;

    -- Its consumer is retired, or the job has left that consumer's code and every scheduler.
    FOR run IN
        UPDATE fanline.job_runs ended
        SET status = 'discarded', has_turn = false, finished_at = clock_timestamp(),
            changed_at = clock_timestamp(),
            error = CASE WHEN consumer IN (SELECT name FROM fanline.consumers WHERE retired_at IS NULL)
                         THEN 'Its job was removed.' ELSE 'Its consumer is retired.' END
        WHERE status IN ('waiting', 'queued', 'running', 'retrying') AND (
            consumer NOT IN (SELECT name FROM fanline.consumers WHERE retired_at IS NULL)
            OR status <> 'running' AND job <> ALL(app_jobs) AND job IN (
                SELECT name FROM fanline.jobs WHERE consumer = ANY(app_consumers)
                  AND planned_until IS NOT NULL AND seen_at < now() - interval '5 minutes'))
        RETURNING ended.*
    LOOP
        PERFORM fanline.advance_jobs(run.tick);
    END LOOP;

    -- A job at repeatable read ends without seeing the runs that began or ended meanwhile.
    PERFORM fanline.advance_jobs(tick)
    FROM (SELECT min(tick) FROM fanline.job_runs WHERE status = 'waiting' GROUP BY job) oldest (tick);

    -- 75 s is `workers.LONGEST_SILENCE`: a handler may block its worker's heartbeat for a minute.
    UPDATE fanline.job_runs orphaned
    SET status = 'retrying', error = 'Its worker died.', changed_at = clock_timestamp()
    WHERE status = 'running' AND changed_at < now() - interval '75 seconds' AND NOT EXISTS (
        SELECT FROM fanline.workers
        WHERE (host, pid) = (orphaned.host, orphaned.pid) AND seen_at > now() - interval '75 seconds');

    -- Expiry must go on even if its event was lost. A second copy changes nothing.
    PERFORM fanline.queue_job_step(job, tick) FROM fanline.job_runs
    WHERE status IN ('queued', 'retrying') AND consumer = 'housekeeping'
      AND changed_at < now() - interval '1 hour';
END
$$;
