"""Whether RabbitMQ is recent enough, and takes messages."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from fanline.amqp.connection import Broker, connected
from fanline.amqp.management import Management, NoAnswer
from fanline.errors import FanlineError
from fanline.maintenance.doctor.finding import Finding, supported
from fanline.settings import Settings

OLDEST = "3.13"
_BLOCK_SECONDS = 2
_ALARM_REMEDY = "It takes no events until it has memory and disk again. Free some, or add more."


async def check_rabbitmq(settings: Settings, broker: Broker) -> AsyncIterator[Finding]:
    version = (broker.raw.server_properties or {}).get("version")
    yield supported("rabbitmq.version", str(version), OLDEST)
    if len(settings.amqp_urls) > 1:
        for finding in await asyncio.gather(*(_node(settings, url) for url in settings.amqp_urls)):
            yield finding
    try:
        health = await Management(settings).get("health/checks/alarms")
        alarm = ", ".join(
            f"{each['resource']} on {each['node']}" for each in health.get("alarms", ())
        )
    except NoAnswer:
        alarm = await _blocked(settings)
    if alarm:
        yield Finding.of(
            "rabbitmq.alarms", "failed", f"There is an alarm: {alarm}. {_ALARM_REMEDY}"
        )
    else:
        yield Finding("rabbitmq.alarms", "ok", "None.")


async def _node(settings: Settings, url: str) -> Finding:
    try:
        async with connected(settings.model_copy(update={"amqp_url": url})) as broker:
            return Finding.of("rabbitmq.node", "ok", broker.address)
    except FanlineError as error:
        return Finding.of("rabbitmq.node", "warning", error)


async def _blocked(settings: Settings) -> str:
    """AMQP tells only a publisher of an alarm, so this sends a message that no queue gets."""
    async with connected(settings) as broker:
        channel = await broker.channel()
        channel.raw.basic_publish("", "", b"?")
        with suppress(TimeoutError):
            async with asyncio.timeout(_BLOCK_SECONDS):
                await channel.call(channel.raw.basic_qos, prefetch_count=1)
        return broker.blocked
