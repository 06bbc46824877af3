import pytest

from tests.promises.app import App
from tests.support.dependency import Dependency


@pytest.fixture
def web():
    with Dependency() as server:
        yield server


@pytest.fixture
async def app(pipeline, web, monkeypatch):
    """With the default ladder of six retries, at a twentieth of its length."""
    pipeline.configure(retry_delays=("50ms", "100ms", "200ms", "400ms", "800ms", "1600ms"))
    monkeypatch.setenv("WEB", web.url)
    monkeypatch.setenv("no_proxy", "*")
    await pipeline.rows("CREATE TABLE effects (event_id text)")
    return App(pipeline)
