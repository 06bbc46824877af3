import pytest

from tests.dead_letters.archive import Archive
from tests.dead_letters.outside import Outside


@pytest.fixture
def archive(db):
    return Archive(db)


@pytest.fixture
def outside(pipeline):
    return Outside(pipeline.settings.amqp_urls[0])
