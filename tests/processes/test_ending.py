"""A command ends when its work has, whatever its libraries leave running."""

import asyncio

from fanline.cli.running import run


def test_a_leftover_task_that_waits_for_ever_once_cancelled_holds_up_no_command():
    ended = []

    async def leftover():
        try:
            await asyncio.Event().wait()
        finally:
            try:
                await asyncio.Event().wait()
            finally:
                ended.append(True)

    async def work():
        task = asyncio.create_task(leftover())
        await asyncio.sleep(0)
        return task

    assert run(work()).cancelled()
    assert ended
