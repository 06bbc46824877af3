"""Against the real ntfy server."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
from standardwebhooks import Webhook

from fanline import Unavailable
from fanline.embedded.install import install
from fanline.embedded.ports import free_ports
from tests.support.push import Answer
from tests.support.waiting import eventually


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).is_success


def messages(topic, **options):
    polled = httpx.get(f"{topic}/json?poll=1", trust_env=False, verify=False, **options)
    return [json.loads(line) for line in polled.raise_for_status().iter_lines()]


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
async def ntfy(request, tmp_path):
    """Its URL. The parameter, if any, holds its settings."""
    program = install("ntfy", ["ntfy=2.21"]) / "bin" / "ntfy"
    address = f"127.0.0.1:{free_ports(1)[0]}"
    (tmp_path / "ntfy.yml").touch()
    command = [program, "serve", "--config", "ntfy.yml", "--listen-http", address]
    with running(command, cwd=tmp_path, env=os.environ | getattr(request, "param", {})):
        await eventually(lambda: answers(f"http://{address}/v1/health"))
        yield f"http://{address}"


async def test_the_longest_text_still_arrives_as_a_message(world, sender, ntfy):
    device = await world.device(2, "ntfy", f"{ntfy}/news")
    for text in ("x" * 4095, "x" * 4096, "😀" * 2000):
        await sender.send(await world.post(text), device)

    assert [(m["message"], m["sequence_id"]) for m in messages(f"{ntfy}/news")] == [
        ("x" * 4095, "post-1"),
        ("x" * 4092 + "…", "post-2"),
        ("😀" * 1023 + "…", "post-3"),
    ]


@pytest.mark.parametrize("ntfy", [{"NTFY_VISITOR_REQUEST_LIMIT_BURST": "1"}], indirect=True)
async def test_its_rate_limit_pauses_every_topic_there(world, sender, ntfy):
    first, second, third = [await world.device(2, "ntfy", f"{ntfy}/{name}") for name in "abc"]
    post = await world.post()
    await sender.send(post, first)
    with pytest.raises(Unavailable, match="429") as limited:
        await sender.send(post, second)
    with pytest.raises(Unavailable, match="pause"):
        await sender.send(post, third)
    assert (limited.value.destination, limited.value.retry_after_ms) == (ntfy, 5000)


TOKEN = "tk_" + "a" * 29
PRIVATE = {
    "NTFY_AUTH_FILE": "users.db",
    "NTFY_AUTH_DEFAULT_ACCESS": "deny-all",
    # The password is sesame.
    "NTFY_AUTH_USERS": "ann:$2a$10$/7vFMPjhD/mYQdIjMDIIG.aVR49OuBe7wfsz4W6rwpBDazGj/hcJq:admin",
    "NTFY_AUTH_TOKENS": f"ann:{TOKEN}",
}


@pytest.mark.parametrize("ntfy", [PRIVATE], indirect=True)
async def test_a_private_topic_takes_a_token_or_a_password(world, sender, ntfy):
    tokens = enumerate((TOKEN, "ann:sesame", "ann:wrong"), 2)
    *good, bad = [await world.device(user, "ntfy", f"{ntfy}/ann", token=t) for user, t in tokens]
    post = await world.post()
    for device in good:
        await sender.send(post, device)
    await sender.send(post, bad)  # Retries would get this address blocked.
    assert len(messages(f"{ntfy}/ann", auth=("ann", "sesame"))) == 2
    assert await world.disabled() == [bad]


async def test_a_post_made_over_http_reaches_ntfy_and_outlasts_a_webhooks_outage(
    pipeline, ntfy, receiver
):
    pipeline.configure(app=("push",))
    pipeline.extra_environment["FANLINE_PUSH_ALLOW_HOSTS"] = "127.0.0.1"
    port = free_ports(1)[0]
    pipeline.start("serve", "--port", str(port))
    await pipeline.run("push")
    await eventually(lambda: answers(f"http://127.0.0.1:{port}/healthz"))
    receiver.answer = lambda request: Answer(503 if len(receiver.requests) <= 5 else 200)

    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as api:
        await api.put("/users/2/following/1")
        await api.post("/users/2/devices", json={"provider": "ntfy", "address": f"{ntfy}/bea"})
        hook = await api.post(
            "/users/2/devices", json={"provider": "webhook", "address": receiver.url}
        )
        post = await api.post("/posts", json={"author_id": 1, "body": "Hello, Bea"})

    await pipeline.until("SELECT count(*) FROM fanline.push_deliveries WHERE state = 'sent'", 2)
    assert [message["message"] for message in messages(f"{ntfy}/bea")] == ["Hello, Bea"]
    last = receiver.requests[-1]
    verified = Webhook(hook.json()["secret"]).verify(last.body, last.headers)
    assert (verified["post_id"], len(receiver.requests)) == (post.json()["id"], 6)
