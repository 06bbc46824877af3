import asyncio
import socket

import pytest

from fanline.errors import FanlineError, UsageError
from fanline.observability import traces
from fanline.observability.endpoints import MAX_CONNECTIONS, listening
from fanline.observability.process import MetricsSettings
from tests.support.observing import get, value_of


def endpoints(settings, host="127.0.0.1", port=0):
    own = MetricsSettings.model_construct(metrics_host=host, metrics_port=port)
    return listening(settings, own, children=None, installation=True)


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # Bound, so that it stays ours, and not listening.
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


async def test_probes_need_no_token_and_metrics_do(pipeline):
    pipeline.configure(admin_token="s3cret")
    with endpoints(pipeline.settings) as port:
        url = f"http://127.0.0.1:{port}"
        paths = ("healthz", "readyz", "metrics", "other")
        assert [(await get(f"{url}/{p}")).status_code for p in paths] == [200, 200, 401, 404]
        for token, status in (("wrong", 401), ("s3cret", 200)):
            answer = await get(f"{url}/metrics", headers={"Authorization": f"Bearer {token}"})
            assert answer.status_code == status
        assert value_of(answer.text, "fanline_server_up") == 3


@pytest.mark.parametrize(
    ("server", "setting", "scheme"),
    [("postgres", "database_url", "postgresql"), ("rabbitmq", "amqp_url", "amqp")],
)
async def test_without_a_server_it_is_alive_but_not_ready(
    pipeline, closed_port, server, setting, scheme
):
    pipeline.configure(**{setting: f"{scheme}://u:p@127.0.0.1:{closed_port}/x"})
    with endpoints(pipeline.settings) as port:
        url = f"http://127.0.0.1:{port}"
        assert (await get(f"{url}/healthz")).status_code == 200
        ready = await get(f"{url}/readyz")
        assert ready.status_code == 503 and server in ready.text.lower()
        assert value_of((await get(f"{url}/metrics")).text, "fanline_server_up", server=server) == 0


async def test_without_a_token_it_keeps_to_loopback(database_settings):
    with (
        pytest.raises(UsageError, match="FANLINE_ADMIN_TOKEN"),
        endpoints(database_settings, "0.0.0.0"),
    ):
        pass
    with endpoints(database_settings) as port:
        answer = await get(f"http://127.0.0.1:{port}/metrics", headers={"Host": "example.org"})
        assert answer.status_code == 403
        with (
            pytest.raises(FanlineError, match="its own FANLINE_METRICS_PORT"),
            endpoints(database_settings, port=port),
        ):
            pass


async def test_silent_connections_are_bounded_in_number_and_time(database_settings, monkeypatch):
    monkeypatch.setattr("fanline.observability.endpoints._CONNECTION_SECONDS", 2)
    with endpoints(database_settings) as port:
        opened = [
            await asyncio.open_connection("127.0.0.1", port) for _ in range(MAX_CONNECTIONS + 1)
        ]
        first, *_, surplus = (reader for reader, _ in opened)
        assert await surplus.read() == b""
        assert not first.at_eof()
        assert [await reader.read() for reader, _ in opened] == [b""] * len(opened)
        assert (await get(f"http://127.0.0.1:{port}/healthz")).json() == {"status": "ok"}
        for _, writer in opened:
            writer.close()


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1/v1/traces"}, True),
        ({"TRACES_EXPORTER": "otlp"}, True),
        ({"TRACES_EXPORTER": "otlp", "SDK_DISABLED": "true"}, False),
        ({"TRACES_EXPORTER": "none", "EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1"}, False),
        ({"TRACES_EXPORTER": "zipkin"}, UsageError),
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_PROTOCOL": "grpc"}, UsageError),
        ({"EXPORTER_OTLP_ENDPOINT": "collector:4318"}, UsageError),
    ],
)
def test_the_standard_variables_switch_traces_on(monkeypatch, variables, wanted):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    if wanted is UsageError:
        with pytest.raises(UsageError, match="OTEL_"):
            traces.are_wanted()
    else:
        assert traces.are_wanted() is wanted
