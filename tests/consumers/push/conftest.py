from contextlib import AsyncExitStack

import pytest
import trustme

from fanline.consumers.push import transport
from fanline.consumers.push.sender import open_sender
from fanline.consumers.push.settings import PushSettings
from tests.support.push import World, receiving


@pytest.fixture
def world(db):
    return World(db)


@pytest.fixture
async def receiver():
    async with receiving() as started:
        yield started


@pytest.fixture
async def tls_receiver(tmp_path):
    """Its certificate is for 127.0.0.1 and hooks.test, by the authority in `ca_file`."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "hooks.test")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with receiving(tmp_path / "server.pem") as started:
        started.ca_file = tmp_path / "ca.pem"
        yield started


@pytest.fixture
async def start_sender(pool, receiver, monkeypatch):
    """Every name resolves to loopback, so that no test can reach another host."""
    monkeypatch.setattr(transport, "system_lookup", lambda host: ["127.0.0.1"])
    async with AsyncExitStack() as stack:

        async def start(allow="127.0.0.1", **settings):
            monkeypatch.setenv("FANLINE_PUSH_ALLOW_HOSTS", allow)
            urls = dict.fromkeys(("fcm_url", "apns_url", "apns_sandbox_url"), receiver.url)
            named = {f"push_{name}": value for name, value in (urls | settings).items()}
            return await stack.enter_async_context(open_sender(pool, PushSettings(**named)))

        yield start


@pytest.fixture
async def sender(start_sender):
    return await start_sender()
