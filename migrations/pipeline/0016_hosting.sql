-- Sensitive names, renamed consumers, the workers' versions, and the results of Django's tasks.

ALTER TABLE fanline.consumers
    -- The fields and headers whose values are never shown, in any consumer's events.
    ADD sensitive text[] NOT NULL DEFAULT '{}',
    ADD renamed_to text COLLATE "C",
    -- The name that its follow-up ids are made with, if that is an earlier one.
    ADD id_scope text;

-- A digest of the app's code.
ALTER TABLE fanline.workers ADD version text;

CREATE TABLE fanline.task_results (
    -- The event's.
    id                text COLLATE "C" PRIMARY KEY,
    -- The event's data, which names the task and has its arguments.
    request           json NOT NULL,
    status            text NOT NULL DEFAULT 'READY'
                      CHECK (status IN ('READY', 'RUNNING', 'FAILED', 'SUCCESSFUL')),
    enqueued_at       timestamptz NOT NULL,
    started_at        timestamptz,
    last_attempted_at timestamptz,
    finished_at       timestamptz,
    return_value      json,
    errors            jsonb NOT NULL DEFAULT '[]',
    worker_ids        jsonb NOT NULL DEFAULT '[]'
);

DROP FUNCTION IF EXISTS fanline.close_batch();
