import pytest

from tests.worker.apps import Shop


@pytest.fixture
def shop(pipeline):
    pipeline.shorten("fanline.worker.heartbeat._BEAT_SECONDS", 0.2)
    return Shop(pipeline)
