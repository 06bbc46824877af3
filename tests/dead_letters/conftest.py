import pytest

from tests.dead_letters.morgue import Morgue


@pytest.fixture
def morgue(db):
    return Morgue(db)
