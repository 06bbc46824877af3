import pytest

from tests.support import sandbox


@pytest.fixture
def blank(pipeline, servers):
    """A pipeline whose database has no schema, and whose FANLINE_APP is not set."""
    with sandbox.new_database(servers.urls) as url:
        pipeline.configure(database_url=url, app=())
        yield pipeline
