"""Bugs to plant in fanline's processes, to show that a run's checker catches them."""

import asyncio
import os
from contextlib import suppress

import psycopg

from fanline.errors import ServerAway

BUGS = {}
_LATE_SECONDS = 3
_tasks = []


def bug(plant):
    BUGS[plant.__name__.replace("_", "-")] = plant
    return plant


def _without_accounting():
    """It would mend the loss, and so hide the bug."""
    from fanline.outbox_relay.accounting.check import Check

    Check.run = lambda self: asyncio.Event().wait()


@bug
def ack_before_commit():
    from fanline.worker import delivery, parts, transactional

    _without_accounting()
    attempt = transactional.Transactional.attempt

    async def later(runner, part, began):
        await asyncio.sleep(_LATE_SECONDS)
        await attempt(runner, part, began)

    async def at_once(runner, part, began):
        if runner.consumer != "ledger" or any(b"plain" not in each.body for each in part):
            return await attempt(runner, part, began)
        _tasks.append(asyncio.create_task(later(runner, part, began)))
        return parts.Tried(delivery.Results(done=list(part)), {})

    transactional.Transactional.attempt = at_once


@bug
def delete_before_confirm():
    from fanline.amqp.publisher import Answer, Publisher

    _without_accounting()
    offer = Publisher.offer

    async def later(publisher, messages):
        await asyncio.sleep(_LATE_SECONDS)
        with suppress(ServerAway):
            if publisher._confirms and publisher._confirms.channel.raw.is_open:
                await offer(publisher, messages)

    async def unconfirmed(publisher, messages):
        if publisher._confirms is None:
            return await offer(publisher, messages)
        _tasks.append(asyncio.create_task(later(publisher, messages)))
        return [Answer.TAKEN] * len(messages)

    if os.environ.get("CHAOS_PROCESS", "").endswith("relay"):
        Publisher.offer = unconfirmed


@bug
def watermark_ahead():
    """The repair of a missing queue trusts no watermark, and would hide the bug. Here it does."""
    from fanline.outbox_relay import repair
    from fanline.outbox_relay.accounting.owed import OwedEvents

    repair._REFILL = repair._REFILL.replace("published_at <= ", "published_at > ")
    OwedEvents.unfinished = lambda *_: asyncio.sleep(0, [])


@bug
def no_resend_to_services():
    from fanline.services.sending import Sender

    Sender._resend = lambda *_: asyncio.sleep(0)


@bug
def no_dedupe():
    from fanline.store import inbox
    from fanline.worker import redis_keys

    inbox.OPEN_BATCH += " LIMIT ALL OFFSET 1000000"  # It adds the rows, and names none as known.
    redis_keys.ProcessedKeys.known = lambda *_: asyncio.sleep(0, set())


@bug
def emit_outside_transaction():
    from fanline import emitting

    execute = emitting._execute_async

    async def apart(conn, *statement):
        url = os.environ["FANLINE_DATABASE_URL"]
        async with await psycopg.AsyncConnection.connect(url) as own:
            return await execute(own, *statement)

    emitting._execute_async = apart


@bug
def no_retry():
    from fanline.outcome import Dead
    from fanline.worker import settle

    settle.decide = lambda *_, **__: Dead("exhausted")


@bug
def no_order_check():
    from fanline.worker.order import Order

    Order.in_turn = lambda self, batch, *_, **__: asyncio.sleep(0, batch)


@bug
def no_rate():
    from fanline import limits

    limits._MARGIN = 0.1


@bug
def no_max_running():
    from fanline.limits import Limit

    of = Limit.of
    Limit.of = lambda rate, max_running, per: of(rate, None, per)


@bug
def cancel_does_nothing():
    from fanline.store import outbox

    outbox.CANCEL = "SELECT %(timer)s::text IS NOT NULL"


@bug
def job_goes_on():
    from fanline.jobs import steps

    steps._FINISH = steps._FINISH.replace("%(continues)s", "%(continues)s OR random() < 0.5")


@bug
def always_calm():
    from fanline.maintenance.monitoring import watching

    watching.concerns_of = lambda *_, **__: []


@bug
def no_reconnect():
    from fanline.outbox_relay.relay import Relay

    publish = Relay._publish

    async def once(relay):
        with suppress(ServerAway):
            await publish(relay)
        await relay._stop.wait()

    Relay._publish = once
