import pytest

from tests.admin.billing import Billing
from tests.support.feeds import api_client


@pytest.fixture
async def billing(pipeline):
    return await Billing(pipeline).declare()


@pytest.fixture
async def admin(billing):
    async with api_client(billing.pipeline.settings) as client:
        yield client
