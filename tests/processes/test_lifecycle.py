import asyncio
from contextlib import asynccontextmanager, suppress

from fanline import lifecycle
from fanline.errors import ServerAway


async def test_a_chore_keeps_its_connection_until_an_outage():
    stop, connections, used = asyncio.Event(), iter(range(9)), []

    @asynccontextmanager
    async def connect():
        yield next(connections)

    async def chore(connection):
        used.append(connection)
        if len(used) == 2:
            raise ServerAway("Gone.")
        if len(used) == 4:
            stop.set()
            return None
        return 0

    await lifecycle.repeat_with(connect, chore, 3600, stop)
    assert used == [0, 0, 1, 1]


async def test_background_work_that_swallows_a_cancel_still_ends(monkeypatch):
    monkeypatch.setattr(lifecycle, "_CANCEL_AGAIN_SECONDS", 0.01)
    steps = asyncio.Queue()

    async def work():
        with suppress(asyncio.CancelledError):
            steps.put_nowait("began")
            await asyncio.Future()
        steps.put_nowait("went on")
        await asyncio.Future()

    async with asyncio.timeout(30), lifecycle.in_background(work()):
        assert await steps.get() == "began"
    assert steps.get_nowait() == "went on"
