import pytest

from tests.worker.apps import Shop


@pytest.fixture
def shop(pipeline):
    return Shop(pipeline)
