from contextlib import closing
from pathlib import Path

import pytest

from fanline.settings import Settings
from tests.support import sandbox
from tests.upgrade.releases import RELEASES, Release, install


@pytest.fixture
def database_settings(servers):
    """Empty, for the old release to migrate."""
    with sandbox.new_database(servers.urls) as url:
        yield Settings.model_construct(database_url=url)


@pytest.fixture(scope="session", params=RELEASES)
def installed(request, tmp_path_factory):
    return request.param, install(RELEASES[request.param], tmp_path_factory.mktemp(request.param))


@pytest.fixture
async def old(installed, pipeline):
    name, site = installed
    with closing(Release(name, pipeline, site)) as release:
        assert (await library_of(release)).is_relative_to(site)
        await release.cli("migrate")
        yield release


@pytest.fixture
def new(pipeline):
    with closing(Release("new", pipeline)) as release:
        yield release


async def library_of(release):
    return Path(await release.python("import fanline, json; print(json.dumps(fanline.__file__))"))
