"""The writer of `breakers`: one state for each handler, which all its workers share."""

from collections.abc import Mapping

import msgspec

from fanline.postgres.database import Connection

DROP_CONSUMER = "DELETE FROM fanline.breakers WHERE consumer = %(name)s"
_SAVE = """
    INSERT INTO fanline.breakers (consumer, handler, state)
    SELECT %s, key, value FROM json_each(%s::json) ORDER BY key
    ON CONFLICT (consumer, handler) DO UPDATE SET state = excluded.state
    RETURNING set_config('synchronous_commit', 'off', true)
"""


async def save(db: Connection, consumer: str, states: Mapping[str, msgspec.Struct]) -> None:
    await db.execute(_SAVE, [consumer, msgspec.json.encode(states).decode()])
