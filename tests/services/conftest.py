from contextlib import ExitStack

import pytest

from tests.services.estate import Service
from tests.support.pipeline import Pipeline


@pytest.fixture
def service(pipeline, servers, databases_on, tmp_path):
    """Makes installations that have a database each, and share the pipeline's virtual host."""
    with ExitStack() as stack:

        async def make(name, handlers=""):
            url = stack.enter_context(databases_on(servers.urls).lend())
            (directory := tmp_path / f"service{len(list(tmp_path.iterdir()))}").mkdir()
            own = Pipeline(pipeline.settings, directory)
            stack.callback(own.close)
            own.configure(database_url=url, namespace=name)
            return await Service(own).set_up(handlers)

        yield make
