import pytest

from tests.support.jobs import Jobs


@pytest.fixture
async def jobs(db, pool):
    async with Jobs(db, pool) as driven:
        yield driven
