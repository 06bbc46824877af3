"""Fixtures for the tests of posts, timelines and analytics."""

import pytest

from tests.support.feeds import Feeds, api_client


@pytest.fixture
def feeds(db):
    return Feeds(db)


@pytest.fixture
async def other(pool):
    """`feeds` on a second connection, for races."""
    async with pool.connection() as connection:
        yield Feeds(connection)


@pytest.fixture
async def api(database_settings):
    async with api_client(database_settings) as client:
        yield client
