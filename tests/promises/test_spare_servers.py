"""With several hosts in a URL, one that is silent or cut off from its cluster is passed over."""

import signal
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from fanline.amqp.connection import connected
from fanline.amqp.transport import open_connection
from fanline.embedded.processes import send
from fanline.errors import ServerAway
from fanline.settings import Settings
from tests.support.cluster import running_cluster
from tests.support.waiting import eventually


@pytest.fixture
def silent():
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as server:
        server.setblocking(False)
        yield server


def address_of(server):
    return f"127.0.0.1:{server.getsockname()[1]}"


async def test_a_silent_database_host_that_is_listed_first_is_no_outage(pipeline, silent):
    url = urlsplit(pipeline.settings.database_url)
    login, _, primary = url.netloc.rpartition("@")
    both = url._replace(netloc=f"{login}@{address_of(silent)},{primary}")
    pipeline.configure(database_url=both.geturl())
    await pipeline.declare()

    concerns = (await pipeline.cli("status", "--json")).json["concerns"]

    assert "database_away" not in {each["kind"] for each in concerns}


async def test_a_silent_broker_node_is_tried_last_from_then_on(pipeline, silent):
    pipeline.configure(amqp_url=f"amqp://{address_of(silent)}/,{pipeline.settings.amqp_url}")

    for _ in range(2):
        async with open_connection(pipeline.settings):
            pass

    silent.accept()[0].close()
    with pytest.raises(BlockingIOError):
        silent.accept()


@pytest.mark.slow
async def test_a_broker_node_in_the_minority_is_left_and_not_used_again(tmp_path):
    with running_cluster(tmp_path) as cluster:
        first = cluster.amqp_url.split(",")[0]
        settings = Settings.model_construct(amqp_url=f"{first},{first}")
        async with open_connection(settings) as connection:
            send(signal.SIGSTOP, [psutil.Process(node.pid) for node in cluster.nodes[1:]])
            await eventually(lambda: not connection.raw.is_open)
        for connect in (open_connection, connected):
            with pytest.raises(ServerAway, match="cut off from most of its cluster"):
                async with connect(settings):
                    pass
