"""Runs a user's consumers, which know nothing of fanline's workings, and reads the results."""

import textwrap
from collections import Counter

from tests.support.waiting import eventually

_HEAD = """
import asyncio, os, time
import requests
from fanline import Consumer, Permanent, Retry, RetryAfter, SomeFailed, emit

WEB = os.environ["WEB"]
shop = Consumer("shop")


def note(*events):
    with open("calls", "a") as file:
        file.write(" ".join(event.event_id for event in events) + "\\n")
"""
_DONE = "SELECT event_id FROM fanline.inbox WHERE consumer = %s"
_DEAD = "SELECT event_id, reason, attempts FROM fanline.dead_letters WHERE state = 'open'"


class App:
    def __init__(self, pipeline):
        self.pipeline = pipeline
        self._versions = -1

    async def declare(self, source):
        self._versions += 1  # This process keeps each file that it has imported.
        self.pipeline.write_app(_HEAD + textwrap.dedent(source), f"app{self._versions or ''}.py")
        await self.pipeline.declare()

    async def queue_up(self, event_type, *data, **options):
        ids = await self.pipeline.emit(event_type, *data, **options)
        await self.pipeline.relay_once()
        return ids

    def work(self, consumer="shop"):
        return self.pipeline.start("consume", consumer)

    def batches(self):
        file = self.pipeline.directory / "calls"
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

    def calls(self):
        return Counter(event_id for batch in self.batches() for event_id in batch)

    async def done(self, consumer="shop"):
        return {event_id for (event_id,) in await self.pipeline.rows(_DONE, [consumer])}

    async def until_done(self, ids, consumer="shop", timeout=60):
        async def left():
            return len(set(ids) - await self.done(consumer))

        await eventually(left, 0, timeout=timeout)

    async def dead(self, count, timeout=60):
        """The reason and the attempts by event, once there are that many."""
        await eventually(lambda: self.pipeline.depth("posts.dlq"), count, timeout=timeout)
        await self.pipeline.cli("dlq", "list")  # It archives them.
        return {row[0]: row[1:] for row in await self.pipeline.rows(_DEAD)}

    async def is_breaker_open(self, consumer="shop"):
        query = "SELECT breaker_open_until IS NOT NULL FROM fanline.consumers WHERE name = %s"
        return await self.pipeline.value(query, [consumer])

    async def attempts(self, event_id):
        query = """
            SELECT attempt, outcome, times, error, next_try_at FROM fanline.attempts
            WHERE event_id = %s ORDER BY first_at
        """
        return await self.pipeline.rows(query, [event_id])
