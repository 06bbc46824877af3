"""How a writer hands its events, in its own transaction, to the rivals that have no outbox.

Each then analyses its queue, before the clock starts. With the statistics of an empty one, a
backlog can cost pgqueuer ten times the CPU.
"""

from collections.abc import Sequence

import msgspec

from fanline.postgres.database import Connection

_ENQUEUE_WORKFLOWS = """
    SELECT count(dbos.enqueue_workflow('count', %s, ARRAY[data]))
    FROM json_array_elements(%s::json) data
"""


async def in_pgqueuer(db: Connection, event_type: str, data: Sequence[object]) -> None:
    from pgqueuer import PsycopgDriver, Queries  # Only `make bench` installs it.

    payloads: list[bytes | None] = [msgspec.json.encode(each) for each in data]
    await Queries(PsycopgDriver(db)).enqueue([event_type] * len(data), payloads, [0] * len(data))
    await db.execute("ANALYZE pgqueuer")


async def in_dbos(db: Connection, event_type: str, data: Sequence[object]) -> None:
    await db.execute(_ENQUEUE_WORKFLOWS, [event_type, msgspec.json.encode(data).decode()])
    await db.execute("ANALYZE dbos.workflow_status")
