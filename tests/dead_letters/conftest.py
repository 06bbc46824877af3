import pytest

from tests.dead_letters.archive import Archive


@pytest.fixture
def archive(db):
    return Archive(db)
