import pytest

from tests.consumers.runtime.apps import Shop


@pytest.fixture
def shop(pipeline):
    return Shop(pipeline)
