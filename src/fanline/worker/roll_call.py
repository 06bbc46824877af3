"""Tells the accounting what this worker holds, and how far its lanes have moved."""

from collections import deque
from contextlib import suppress
from weakref import WeakKeyDictionary

import msgspec

from fanline.errors import ServerAway
from fanline.store.workers import Arrival, LaneReport
from fanline.worker.context import Context
from fanline.worker.lane import Lane

_DEPTHS_KEPT = 100

_ANSWER = """
    UPDATE fanline.workers SET answered_call = %s, answer = %s::json WHERE id = %s
    RETURNING set_config('synchronous_commit', 'off', true)
"""


class RollCall:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._depths: WeakKeyDictionary[Lane, deque[tuple[float, int]]] = WeakKeyDictionary()
        """When each was read, and the `received` by which all that it counted has left."""

    async def keep_answering(self) -> None:
        context, heartbeat = self._context, self._context.heartbeat
        while True:
            await heartbeat.roll_called.wait()
            heartbeat.roll_called.clear()
            call = heartbeat.roll_call
            with suppress(ServerAway):  # The accounting asks again.
                reports = [await self._report(lane) for lane in list(heartbeat.lanes)]
                answer = msgspec.json.encode(reports).decode()
                async with context.connection() as db:
                    await db.execute(_ANSWER, [call, answer, heartbeat.worker_id])

    async def _report(self, lane: Lane) -> LaneReport:
        clock, channel = self._context.heartbeat.clock, lane.channel
        asked = clock()
        queue = await channel.call(channel.raw.queue_declare, lane.queue, passive=True)
        depths = self._depths.setdefault(lane, deque(maxlen=_DEPTHS_KEPT))
        depths.append((asked, lane.received + queue.message_count))
        return LaneReport(
            lane.vip,
            queue.message_count,
            queue.consumer_count,
            list(filter(None, lane.unacked.values())),
            [Arrival(event_id, clock.at(at), due) for event_id, at, due in lane.arrivals],
            max((at for at, needed in depths if needed <= lane.received), default=None),
        )
