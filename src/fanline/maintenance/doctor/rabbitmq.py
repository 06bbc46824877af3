"""Whether RabbitMQ is recent enough, and takes messages."""

import asyncio
from contextlib import suppress

from fanline.amqp.connection import Broker, connected
from fanline.amqp.management import Management, NoAnswer
from fanline.errors import FanlineError
from fanline.maintenance.doctor.finding import Finding, Findings, failed, ok, supported, warning
from fanline.settings import Settings

OLDEST = "3.13"
BLOCK_SECONDS = 2


async def check_rabbitmq(settings: Settings, broker: Broker) -> Findings:
    yield supported("rabbitmq.version", broker.version, OLDEST)
    if len(settings.amqp_urls) > 1:
        for finding in await asyncio.gather(*(_node(settings, url) for url in settings.amqp_urls)):
            yield finding
    if alarm := await _alarm(settings, broker):
        remedy = "It takes no events until it has memory and disk again. Free some, or add more."
        yield failed("rabbitmq.alarms", f"There is an alarm: {alarm}. {remedy}")
    else:
        yield ok("rabbitmq.alarms", "None.")


async def _node(settings: Settings, url: str) -> Finding:
    try:
        async with connected(settings.model_copy(update={"amqp_url": url})) as broker:
            return ok("rabbitmq.node", broker.address)
    except FanlineError as error:
        return warning("rabbitmq.node", error)


async def _alarm(settings: Settings, broker: Broker) -> str:
    with suppress(NoAnswer):
        alarms = (await Management(settings).get("health/checks/alarms")).get("alarms", ())
        return ", ".join(f"{each['resource']} on {each['node']}" for each in alarms)
    # AMQP tells only a publisher of an alarm, so this sends a message that no queue gets.
    channel = await broker.channel()
    channel.publish([("", "", b"?", None)])
    with suppress(TimeoutError):
        await asyncio.wait_for(channel.set_prefetch(1), BLOCK_SECONDS)
    return channel.connection.blocked
