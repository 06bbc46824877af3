import pytest

from tests.operations.dead_letters.morgue import Morgue


@pytest.fixture
def morgue(db):
    return Morgue(db)
