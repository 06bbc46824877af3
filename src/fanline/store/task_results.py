"""The statements on `task_results`. They run on Django's connection, with the task's id as `id`."""

from fanline.store.expiry import old_rows

# A task that never reported is failed once its event is a dead letter, as after a crash or a time
# limit. It is ready again once that is replayed.
_LETTER = "FROM fanline.dead_letters WHERE event_id = task_results.id"
_COLUMNS = f"""
    request::text, coalesce((
        SELECT CASE WHEN state IN ('open', 'discarded') THEN 'FAILED'
                    WHEN state = 'replayed' AND resolved_at > last_attempted_at THEN 'READY' END
        {_LETTER} AND status <> 'SUCCESSFUL' LIMIT 1), status),
    enqueued_at, started_at, last_attempted_at,
    coalesce(finished_at, (SELECT max(dead_at) {_LETTER})),
    return_value::text, errors::text, worker_ids::text,
    (SELECT concat(error_type, ': ', error) {_LETTER} LIMIT 1)
"""
ADD = f"""
    INSERT INTO fanline.task_results (id, request, enqueued_at)
    VALUES (%(id)s, %(request)s, clock_timestamp()) RETURNING {_COLUMNS}
"""
READ = f"SELECT {_COLUMNS} FROM fanline.task_results WHERE id = %(id)s"
# The row may have expired while its dead letter waited, and the letter may have been edited.
START = f"""
    INSERT INTO fanline.task_results AS task_results
        (id, request, enqueued_at, status, started_at, last_attempted_at, worker_ids)
    VALUES (%(id)s, %(request)s, %(enqueued_at)s, 'RUNNING', now(), now(), %(worker)s)
    ON CONFLICT (id) DO UPDATE
    SET request = excluded.request, status = 'RUNNING', finished_at = NULL,
        started_at = coalesce(task_results.started_at, now()), last_attempted_at = now(),
        worker_ids = CASE WHEN jsonb_array_length(task_results.worker_ids) < 1000
                          THEN task_results.worker_ids || excluded.worker_ids
                          ELSE task_results.worker_ids END
    WHERE task_results.status <> 'SUCCESSFUL'
    RETURNING {_COLUMNS}
"""
END = f"""
    UPDATE fanline.task_results
    SET status = %(status)s, return_value = %(value)s,
        finished_at = CASE WHEN %(status)s <> 'READY' THEN clock_timestamp() END,
        errors = CASE WHEN jsonb_array_length(errors) < 100 THEN errors ELSE errors - 1 END
                 || %(errors)s::jsonb
    WHERE id = %(id)s RETURNING {_COLUMNS}
"""

expire = old_rows(
    "task_results",
    f"""coalesce(finished_at, last_attempted_at) < %(cutoff)s AND NOT EXISTS (
        SELECT {_LETTER} UNION ALL
        SELECT FROM fanline.event_log WHERE event_id = task_results.id OFFSET 0)""",
)
