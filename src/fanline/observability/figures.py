"""What the metrics and the alerts need beyond `fanline status`."""

from dataclasses import dataclass

from psycopg.rows import class_row

from fanline.dead_letters.selection import IS_OPEN
from fanline.postgres.database import Connection

NEW_SECONDS = 15 * 60
"""How long an open dead letter counts as new."""

# Any publisher can name any consumer in a letter, so only registered names become labels.
_NEW_LETTERS = f"""
    SELECT consumer, letters, (
        SELECT error_type || ': ' || left(error, 300) FROM fanline.dead_letters WHERE id = latest
    ) AS error
    FROM (
        SELECT coalesce(known.name, '') AS consumer, count(*) AS letters, max(letter.id) AS latest
        FROM fanline.dead_letters letter
        LEFT JOIN fanline.consumers known ON known.name = consumer AND retired_at IS NULL
        WHERE {IS_OPEN} AND opened_at > now() - %s * interval '1 second'
        GROUP BY 1
    ) fresh
"""
_JOBS = """
    SELECT name, failures.*, last.*,
           (SELECT extract(epoch FROM now() - min(created_at))::float FROM fanline.job_runs
            WHERE job = name AND status IN ('waiting', 'queued', 'running', 'retrying'))
               AS unfinished_seconds
    FROM fanline.jobs
    CROSS JOIN LATERAL (
        SELECT count(*) AS failed, (array_agg(left(error, 300) ORDER BY tick DESC))[1] AS error
        FROM fanline.job_runs WHERE job = name AND status = 'failed'
    ) failures
    LEFT JOIN LATERAL (
        SELECT extract(epoch FROM finished_at)::float AS succeeded_at,
               extract(epoch FROM finished_at - started_at)::float AS took_seconds
        FROM fanline.job_runs WHERE job = name AND status = 'succeeded' ORDER BY tick DESC LIMIT 1
    ) last ON true
    ORDER BY name
"""


@dataclass(frozen=True)
class NewLetters:
    consumer: str
    """Empty for those of no active consumer."""
    letters: int
    error: str
    """That of the latest."""


@dataclass(frozen=True)
class JobFigures:
    name: str
    failed: int
    """Runs that wait for a person to replay or discard them."""
    error: str | None
    succeeded_at: float | None
    took_seconds: float | None
    unfinished_seconds: float | None


async def new_letters(db: Connection) -> list[NewLetters]:
    cursor = db.cursor(row_factory=class_row(NewLetters))
    return await (await cursor.execute(_NEW_LETTERS, [NEW_SECONDS], prepare=False)).fetchall()


async def job_figures(db: Connection) -> list[JobFigures]:
    cursor = db.cursor(row_factory=class_row(JobFigures))
    return await (await cursor.execute(_JOBS, prepare=False)).fetchall()
