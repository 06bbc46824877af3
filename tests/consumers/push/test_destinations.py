import asyncio
from collections import Counter

import pytest

from fanline.consumers.push import destinations
from fanline.consumers.push.destinations import (
    CONCURRENCY,
    PER_DESTINATION,
    PER_DESTINATION_WHEN_CROWDED,
    Busy,
    Destinations,
)
from tests.support.waiting import eventually


class Traffic:
    """Requests that stay open until `answering` is set."""

    def __init__(self):
        self.destinations = Destinations()
        self.answering = asyncio.Event()
        self.open = Counter()
        self.most = 0

    def start(self, origin, count):
        return [asyncio.create_task(self._request(origin)) for _ in range(count)]

    async def _request(self, origin):
        async with self.destinations.slot(origin):
            self.open[origin] += 1
            self.most = max(self.most, self.open[origin])
            try:
                await (asyncio.sleep(0) if origin == "healthy" else self.answering.wait())
            finally:
                self.open[origin] -= 1


async def test_a_busy_healthy_destination_has_nothing_turned_away():
    traffic = Traffic()
    await asyncio.gather(*traffic.start("healthy", CONCURRENCY * 4))
    assert traffic.most == PER_DESTINATION


async def test_many_slow_destinations_leave_room_for_a_healthy_one(monkeypatch):
    traffic = Traffic()
    with monkeypatch.context() as patch:
        patch.setattr(destinations, "PATIENCE_SECONDS", 0.01)
        slow = [request for n in range(10) for request in traffic.start(f"slow{n}", 200)]
        held = 2 * PER_DESTINATION + 8 * PER_DESTINATION_WHEN_CROWDED
        await eventually(lambda: sum(not request.done() for request in slow), held)
        assert held <= CONCURRENCY - PER_DESTINATION
        with pytest.raises(Busy):
            await traffic.start("slow0", 1)[0]

    await asyncio.gather(*traffic.start("healthy", 1000))

    traffic.answering.set()
    results = await asyncio.gather(*slow, return_exceptions=True)
    assert Counter(type(result) for result in results) == {Busy: 2000 - held, type(None): held}


async def test_cancelled_requests_give_their_slots_back():
    traffic = Traffic()
    requests = traffic.start("slow", PER_DESTINATION * 3)
    await eventually(lambda: traffic.open["slow"], PER_DESTINATION)
    for half in (requests[:PER_DESTINATION], requests[PER_DESTINATION:]):
        for request in half:
            request.cancel()
        await asyncio.sleep(0)  # The first half hands its slots to some that never get to run.
    await asyncio.gather(*requests, return_exceptions=True)

    again = traffic.start("slow", PER_DESTINATION)
    await eventually(lambda: traffic.open["slow"], PER_DESTINATION)
    traffic.answering.set()
    await asyncio.gather(*again)
