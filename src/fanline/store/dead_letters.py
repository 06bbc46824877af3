"""Writes `dead_letters`, and `withdrawn`, the events that a person took from a consumer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

from fanline.postgres.database import Connection

_INBOX_ID = "fanline.inbox WHERE consumer = letter.consumer AND event_id = letter.event_id"
INBOX_ROW = f"""{_INBOX_ID}
    AND coalesce(inbox.event_type = letter.event_type, letter.reason <> 'id_reused')"""
IS_OPEN = f"letter.state = 'open' AND NOT EXISTS (SELECT FROM {INBOX_ROW} OFFSET 0)"
_LOCK = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = '15s';
    SET LOCAL enable_seqscan = off; SET LOCAL jit = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
    SELECT pg_advisory_xact_lock(hashtext('fanline'), hashtext('dead letters'))
"""
_EXPIRE = """
    DELETE FROM fanline.dead_letters WHERE state <> 'open' AND id = ANY(ARRAY(
        SELECT id FROM fanline.dead_letters WHERE state <> 'open' AND resolved_at < %s
        ORDER BY resolved_at LIMIT %s))
"""
_EXPIRE_WITHDRAWN = """
    DELETE FROM fanline.withdrawn WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fanline.withdrawn WHERE withdrawn_at < %s AND NOT EXISTS (
            SELECT FROM fanline.event_log WHERE event_id = withdrawn.event_id
            UNION ALL SELECT FROM fanline.dead_letters WHERE event_id = withdrawn.event_id OFFSET 0)
        LIMIT %s))
"""


@asynccontextmanager
async def locked(db: Connection) -> AsyncIterator[None]:
    """A transaction in which nobody else archives or resolves letters."""
    async with db.transaction():
        await db.execute(_LOCK, prepare=False)
        yield


async def expire(db: Connection, resolved_before: datetime, limit: int = 5000) -> int:
    """Deletes up to `limit` letters that were resolved before that time, and returns how many."""
    async with locked(db):
        return (await db.execute(_EXPIRE, [resolved_before, limit], prepare=False)).rowcount


async def expire_withdrawn(db: Connection, cutoff: datetime, limit: int) -> int:
    """Forgets old withdrawals of events that are neither in the log nor dead."""
    return (await db.execute(_EXPIRE_WITHDRAWN, [cutoff, limit], prepare=False)).rowcount
