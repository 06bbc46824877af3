import pytest

from fanline.outbox_relay.accounting import observing
from tests.support.feeds import api_client


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(observing, "SECONDS_APART", 0.1)


@pytest.fixture
async def admin(pipeline):
    async with api_client(pipeline.settings) as client:
        yield client
