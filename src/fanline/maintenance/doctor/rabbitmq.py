"""Whether RabbitMQ is recent enough, and takes messages."""

import asyncio
import re
from collections.abc import Collection
from contextlib import suppress

from fanline import Consumer
from fanline.amqp.connection import Broker, connected
from fanline.amqp.entities import Exchange
from fanline.amqp.management import Management, NoAnswer
from fanline.amqp.transport import Denied, Refused, parameters_for
from fanline.errors import FanlineError
from fanline.maintenance.doctor.finding import Finding, Findings, failed, ok, supported, warning
from fanline.settings import Settings
from fanline.topology.layout import Layout

OLDEST = "3.13"
BLOCK_SECONDS = 2


async def check_rabbitmq(settings: Settings, broker: Broker) -> Findings:
    yield supported("rabbitmq.version", broker.version, OLDEST)
    if len(settings.amqp_urls) > 1:
        for finding in await asyncio.gather(*(_node(settings, url) for url in settings.amqp_urls)):
            yield finding
    if has_cluster_faults(broker.version) and await _is_cluster(settings):
        harm = "can stall retries after a queue's leader or members have changed"
        remedy = "Upgrade to 4.2.7, or to 4.3.3 or later."
        yield warning("rabbitmq.cluster", f"In a cluster, {broker.version} {harm}. {remedy}")
    if alarm := await _alarm(settings, broker):
        remedy = "It takes no events until it has memory and disk again. Free some, or add more."
        yield failed("rabbitmq.alarms", f"There is an alarm: {alarm}. {remedy}")
    else:
        yield ok("rabbitmq.alarms", "None.")


async def check_permissions(settings: Settings, app: Collection[Consumer]) -> Findings:
    """Does what a worker does, in a way that sends and takes nothing."""
    layout = Layout(settings.prefix)
    async with connected(settings) as broker:  # Its own, since an alarm blocks a publisher's.
        for lane in (layout.lane(each.name, vip=vip) for each in app for vip in (True, False)):
            channel = await broker.channel()
            with suppress(Refused):  # The right is checked before the wrong argument.
                wrong = {"x-priority": "none"}
                await channel.call(
                    channel.raw.basic_consume, lane, lambda *_: None, arguments=wrong
                )
        for name in (layout.events, layout.dead, *(layout.retry(each.name) for each in app)):
            if await broker.exists(Exchange(name)):
                channel = await broker.channel()
                await channel.call(channel.raw.tx_select)  # It is never committed.
                channel.publish([(name, "", b"?", None, None)])
                with suppress(TimeoutError):  # An alarm, which the next check reports.
                    await asyncio.wait_for(channel.call(channel.raw.tx_rollback), BLOCK_SECONDS)
                if channel.connection.blocked:
                    return
                channel.close()
    yield ok("rabbitmq.permissions", "It may publish, and read its queues.")


def has_cluster_faults(version: str) -> bool:
    """In at-least-once dead-lettering, by which every retry comes back."""
    numbers = tuple(map(int, re.findall(r"\d{1,9}", version)[:3]))
    return numbers < (4, 2, 7) or (4, 3) <= numbers < (4, 3, 3)


async def _is_cluster(settings: Settings) -> bool:
    with suppress(NoAnswer):
        return len(await Management(settings).get("nodes?columns=name")) > 1
    return len(settings.amqp_urls) > 1


async def _node(settings: Settings, url: str) -> Finding:
    try:
        broker = await Broker.open(parameters_for(settings, url))
    except FanlineError as error:
        return warning("rabbitmq.node", error)
    await broker.close()
    return ok("rabbitmq.node", broker.address)


async def _alarm(settings: Settings, broker: Broker) -> str:
    with suppress(NoAnswer):
        alarms = (await Management(settings).get("health/checks/alarms")).get("alarms", ())
        return ", ".join(f"{each['resource']} on {each['node']}" for each in alarms)
    # AMQP tells only a publisher of an alarm, so this sends a message that is never committed.
    events = Layout(settings.prefix).events
    exchange = events if await broker.exists(Exchange(events)) else ""
    channel = await broker.channel()
    await channel.call(channel.raw.tx_select)
    channel.publish([(exchange, "", b"?", None, None)])
    with suppress(TimeoutError, Denied):
        await asyncio.wait_for(channel.set_prefetch(1), BLOCK_SECONDS)
    return channel.connection.blocked
