"""How far each unfinished rewind has come. The statements take the consumer as `name`."""

from datetime import timedelta

from fanline.postgres.database import Connection
from fanline.store.expiry import old_rows

_THIS = "consumer = %(name)s AND request = %(request)s"
READ = f"SELECT started_at, until, after_at, after_id, sent FROM fanline.rewinds WHERE {_THIS}"
START = """
    INSERT INTO fanline.rewinds (consumer, request, started_at, until, after_at)
    VALUES (%(name)s, %(request)s, %(started_at)s, %(until)s, %(after_at)s) ON CONFLICT DO NOTHING
"""
ADVANCE = f"""
    UPDATE fanline.rewinds SET after_at = %(last_at)s, after_id = %(last_id)s, sent = sent + %(new)s
    WHERE {_THIS}
"""
FINISH = f"DELETE FROM fanline.rewinds WHERE {_THIS}"
# However short the retention, since somebody may still resume the rewind.
expire = old_rows("rewinds", "started_at < %(cutoff)s", keep_at_least=timedelta(days=14))


async def abandon(db: Connection, consumer: str) -> None:
    await db.execute("DELETE FROM fanline.rewinds WHERE consumer = %s", [consumer])
