import pytest

from tests.topology.installation import Installation


@pytest.fixture
async def installation(pipeline):
    async with pipeline.management() as api:
        yield Installation(pipeline, api)
