import asyncio

import pytest

from fanline.errors import ServerAway
from fanline.postgres.coalescing import Coalescer


@pytest.mark.parametrize(("error", "turns"), [(ServerAway("away"), 1), (ValueError(), 4)])
async def test_an_outage_answers_all_who_wait_and_another_error_its_own_batch(error, turns):
    run = []

    async def fail(items):
        run.append(items)
        raise error

    shared = Coalescer(fail, at_most=3)
    assert await asyncio.gather(*map(shared, range(10)), return_exceptions=True) == [error] * 10
    assert run == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]][:turns]
