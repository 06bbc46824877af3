-- Scheduled jobs and their runs.

CREATE TABLE fanline.jobs (
    name          text COLLATE "C" PRIMARY KEY,
    consumer      text COLLATE "C" NOT NULL,
    schedule      text NOT NULL,
    tz            text NOT NULL,
    parents       text[] NOT NULL,
    catch_up      boolean NOT NULL,
    -- Every tick up to here has a run or was passed over. Null until a scheduler has the job.
    planned_until timestamptz,
    -- Renewed every minute while a scheduler has the job.
    seen_at       timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE fanline.job_runs (
    job          text COLLATE "C" NOT NULL,
    tick         timestamptz NOT NULL,
    consumer     text COLLATE "C" NOT NULL,
    parents      text[] NOT NULL,
    status       text NOT NULL DEFAULT 'waiting' CHECK (status IN (
                     'waiting', 'held', 'queued', 'running', 'retrying',
                     'succeeded', 'failed', 'discarded', 'skipped')),
    manual       boolean NOT NULL DEFAULT false,
    -- The first of the ticks that were passed over in favour of this one.
    missed_since timestamptz,
    -- The event of the current step. Null until the run is queued.
    event_id     text COLLATE "C" UNIQUE,
    step         integer NOT NULL DEFAULT 0,
    -- Calls of the job's function, over all steps and replays.
    attempts     integer NOT NULL DEFAULT 0,
    checkpoint   json,
    error        text,
    -- From its first call until it ends or dies. A replayed run has to get the turn again.
    has_turn     boolean NOT NULL DEFAULT false,
    host         text,
    pid          integer,
    created_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    started_at   timestamptz,
    finished_at  timestamptz,
    changed_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (job, tick)
);
CREATE UNIQUE INDEX job_runs_never_overlap ON fanline.job_runs (job) WHERE has_turn;
CREATE INDEX job_runs_under_way ON fanline.job_runs (job, status, tick)
    WHERE status IN ('waiting', 'queued', 'running', 'retrying');
CREATE INDEX job_runs_not_begun ON fanline.job_runs (tick) WHERE status IN ('waiting', 'held');
