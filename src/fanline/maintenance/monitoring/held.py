"""The part of each consumer's backlog that waits in `fanline.held`, and not in its lanes."""

from fanline.postgres.database import Connection

EXACT_ROWS = 50_000
_SAMPLED_PAGES = 1500

# The planner would read a large table whole, or trust statistics from when it was empty.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"
_COUNT = """
    SELECT name, (SELECT count(*) FROM (
                      SELECT FROM fanline.held WHERE consumer = name LIMIT %s) counted)
    FROM fanline.consumers
"""
_PAGES = "SELECT pg_relation_size('fanline.held') / current_setting('block_size')::int"
# The same pages each time, so that a backlog which stands still does not seem to move.
_SAMPLE = """
    SELECT consumer, count(*) FROM fanline.held TABLESAMPLE SYSTEM (%s) REPEATABLE (0)
    GROUP BY consumer
"""
# An event waited in its lane before it was held, and the log knows since when.
_AGE = """
    SELECT extract(epoch FROM now() - min(coalesce(
        (SELECT max(published_at) FROM fanline.event_log
         WHERE event_id = head.event_id AND coalesce(target, %(name)s) = %(name)s),
        held_at)))::float
    FROM fanline.subscriptions wanted, (VALUES (true), (false)) AS lane (is_vip), LATERAL (
        SELECT event_id, held_at FROM fanline.held
        WHERE consumer = wanted.consumer AND event_type = wanted.event_type AND vip = is_vip
        ORDER BY id LIMIT 1
    ) head
    WHERE wanted.consumer = %(name)s
"""


async def count_held(db: Connection) -> dict[str, int]:
    """For each consumer that has any. A count above `EXACT_ROWS` comes from a sample."""
    async with db.transaction():
        await db.execute(_BY_INDEX, prepare=False)
        cursor = await db.execute(_COUNT, [EXACT_ROWS + 1], prepare=False)
        counts = {name: count for name, count in await cursor.fetchall() if count}
    if max(counts.values(), default=0) > EXACT_ROWS:
        [(pages,)] = await (await db.execute(_PAGES)).fetchall()
        share = min(_SAMPLED_PAGES / max(pages, 1), 1)
        for name, seen in await (await db.execute(_SAMPLE, [100 * share])).fetchall():
            if counts.get(name, 0) > EXACT_ROWS:
                counts[name] = max(counts[name], round(seen / share))
    return counts


async def oldest_held(db: Connection, consumer: str) -> float | None:
    """Its age in seconds."""
    async with db.transaction():
        await db.execute(_BY_INDEX, prepare=False)
        [(age,)] = await (await db.execute(_AGE, {"name": consumer}, prepare=False)).fetchall()
    return None if age is None else float(age)
