import pytest

from tests.topology.rig import Rig


@pytest.fixture
async def rig(pipeline):
    async with pipeline.management() as api:
        yield Rig(pipeline, api)
