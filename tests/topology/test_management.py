from urllib.parse import urlsplit

import pytest

from fanline.amqp.management import Management, NoAnswer, management_urls, virtual_host
from fanline.settings import Settings


@pytest.mark.parametrize(
    ("amqp", "expected"),
    [
        ("amqp://u:p%40w@mq.example/app", ["http://u:p%40w@mq.example:15672"]),
        ("amqp://u:p@mq.example:5672", ["http://u:p@mq.example:15672"]),
        ("amqps://u:p@mq.example/", ["https://u:p@mq.example:15671"]),
        ("amqp://u:p@[::1]", ["http://u:p@[::1]:15672"]),
        ("amqp://a.example,amqp://b.example:5673", ["http://a.example:15672"]),
        ("amqp://u:p@mq.example:5673", []),
        ("amqps://u:p@mq.example:5672", []),
    ],
)
def test_only_a_default_port_is_guessed_from(amqp, expected):
    assert management_urls(Settings.model_construct(amqp_url=amqp)) == expected
    given = Settings.model_construct(amqp_url=amqp, management_url="https://api.example")
    assert management_urls(given) == ["https://api.example"]


@pytest.mark.parametrize(
    ("path", "name"), [("", "/"), ("/%2F", "/"), ("/a%20b?heartbeat=5", "a b")]
)
def test_the_virtual_host(path, name):
    assert virtual_host(Settings.model_construct(amqp_url=f"amqp://mq.example{path}")) == name


async def test_credentials_come_from_the_url_or_else_from_amqp(pipeline):
    address = urlsplit(pipeline.settings.management_url).netloc.rpartition("@")[2]
    pipeline.configure(management_url=f"http://{address}/api/")
    assert "amq.topic" in await Management(pipeline.settings).listing("exchanges")

    pipeline.configure(management_url=f"http://fanline:hunter2@{address}")
    with pytest.raises(NoAnswer, match="refuses the password") as refusal:
        await Management(pipeline.settings).listing("exchanges")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("url", ["mq.example:15672", "ftp://mq.example", "http://mq.example:port"])
async def test_a_malformed_url_is_named(url):
    settings = Settings.model_construct(amqp_url="amqp://mq.example:1", management_url=url)
    with pytest.raises(NoAnswer, match="must look like"):
        await Management(settings).get("overview")


async def test_a_monitoring_user_can_check_everything(installation, pipeline):
    await pipeline.declare()
    user, address = pipeline.vhost, urlsplit(pipeline.settings.management_url).netloc
    async with pipeline.management() as api:
        await api.put(f"/api/users/{user}", json={"password": user, "tags": "monitoring"})
        try:
            await installation.http("PUT", "permissions", user, configure="", write="", read=".*")
            await installation.http(
                "PUT", "policies", "p", pattern="vip", definition={"expires": 10**8}
            )
            pipeline.configure(management_url=f"http://{user}:{user}@{address.rpartition('@')[2]}")
            plan = await installation.plan()
        finally:
            await api.delete(f"/api/users/{user}")
    assert (plan.unchecked, [fault.argument for fault in plan.faults]) == ("", ["expires"])
