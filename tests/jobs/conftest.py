import pytest

from tests.support.jobs import Jobs


@pytest.fixture
async def jobs(db, lent_pool):
    async with Jobs(db, lent_pool) as driven:
        yield driven
