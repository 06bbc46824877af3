"""What the demo does, step by step, once its processes are started."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from fanline import emit_many_async
from fanline.app import BUILT_IN
from fanline.errors import FanlineError
from fanline.lifecycle import task_group
from fanline.postgres import database
from fanline.producers.demo import faults
from fanline.producers.demo.board import Board
from fanline.producers.demo.check import Check, check_pages, check_pushes, check_stores
from fanline.producers.demo.plan import PAGE, Plan, text_of
from fanline.producers.demo.progress import Progress, read_progress, seconds_to_timeline, unfinished
from fanline.producers.demo.receiver import Receiver
from fanline.producers.demo.rig import RETRY_DELAYS, Rig
from fanline.producers.imports import import_file
from fanline.text import one_line

BATCH_POSTS = 500
_REGISTRATIONS_AT_ONCE = 8

_CREATE_POSTS = """
    SELECT count(fanline.create_post(author_id, body, id))
    FROM unnest(%b::bigint[], %b::text[], %b::bigint[]) AS post (author_id, body, id)
"""
_FIRST_EVENTS = """
    SELECT event_id, payload FROM fanline.event_log
    WHERE event_type = 'post.created' AND (payload->>'post_id')::bigint <> ALL (%s::bigint[])
    ORDER BY published_at, id LIMIT %s
"""
_WORKERS = "SELECT count(*) FROM fanline.workers"


@dataclass
class Story:
    plan: Plan
    rig: Rig
    board: Board
    receiver: Receiver
    db: database.Connection
    http: aiohttp.ClientSession
    written: int = 0

    async def import_follows(self, file: Path) -> None:
        follows = self.plan.graph.follows

        def report(rows: int, _total: int | None) -> None:
            self.board.moved_at = time.monotonic()  # Rows that repeat can outnumber the follows.
            self.board.show("Follows", min(rows, follows - 1), follows)

        report(0, None)
        summary = await import_file(self.db, "follows", file, on_progress=report)
        self.board.show("Follows", summary.imported, summary.imported)

    async def await_processes(self) -> None:
        self.board.show("Processes")
        while True:
            with suppress(aiohttp.ClientError):
                workers = await (await self.db.execute(_WORKERS)).fetchone()
                async with self.http.get("/readyz") as reply:
                    if reply.ok and workers == (len(BUILT_IN),):
                        break
            await asyncio.sleep(0.1)
        self.board.show("Processes", len(self.rig.children), len(self.rig.children))

    async def register_devices(self) -> None:
        users, numbers = iter(self.plan.devices), itertools.count(1)

        async def register() -> None:
            for user in users:
                device = {"provider": "webhook", "address": self.receiver.url_of(user)}
                path = f"/users/{self.plan.graph.ids[user]}/devices"
                self.receiver.expect(user, (await self._call("POST", path, device))["secret"])
                self.board.show("Devices", next(numbers), len(self.plan.devices))

        async with task_group() as group:
            for _ in range(_REGISTRATIONS_AT_ONCE):
                group.create_task(register())

    async def post_in_bulk(self) -> float:
        """Returns the seconds until all was done but for what is doomed to be a dead letter."""
        plan, began = self.plan, time.monotonic()
        pushes = plan.bulk_pushes - len(plan.doomed_pushes)
        async with task_group() as group:
            group.create_task(self._write())
            await self._until(
                lambda now: (
                    now.fanned_out >= plan.bulk - len(plan.doomed_posts)
                    and now.counted_posts >= plan.bulk
                    and now.counted_pushes >= pushes
                )
            )
            return time.monotonic() - began

    async def replay(self) -> None:
        dead = self.plan.dead_letters
        await self._until(lambda now: now.dead >= dead)
        self.board.show("Replay", 0, dead)
        faults.mend(self.rig.directory)
        self.receiver.mend()
        await self.rig.command("dlq", "replay", "--all", "--yes")
        await self._until(lambda now: now.revived >= dead)
        self.board.show("Replay", dead, dead)

    async def post_one_by_one(self) -> list[float]:
        """Returns the seconds that each post took from its transaction to the timelines."""
        plan, waits = self.plan, list[float]()
        self.board.show("Latency", 0, plan.posts - plan.bulk)
        for post_id in range(plan.bulk + 1, plan.posts + 1):
            post = {"id": post_id, "author_id": plan.author_id(post_id), "body": text_of(post_id)}
            made = await self._call("POST", "/posts", post)
            arrival = (self.db, made["created_at"], made["event_id"])
            while (seconds := await seconds_to_timeline(*arrival)) is None:
                await asyncio.sleep(0.001)
            waits.append(seconds)
            self.written += 1
            self.board.show("Latency", len(waits), plan.posts - plan.bulk)
        return waits

    async def check(self) -> tuple[list[Check], Progress]:
        plan, board = self.plan, self.board
        board.show("Check")
        while await unfinished(self.db):
            await self._look()
            await asyncio.sleep(0.2)
        # The workers report their outcomes once a second.
        last = await self._until(
            lambda now: now.duplicates >= self._duplicates and now.retries >= self._retries
        )
        pages = []
        for user_id, expected in plan.first_pages():
            page = await self._call("GET", f"/users/{user_id}/timeline?limit={PAGE}")
            pages.append((user_id, expected, [int(post["id"]) for post in page["posts"]]))
        checks = await check_stores(self.db, plan, lambda rows: board.show("Check", rows))
        checks[3:3] = [  # After the timelines' rows, so that the report follows a post's way.
            check_pages(pages),
            check_pushes(plan, self.receiver.tally, self.receiver.forged),
        ]
        board.show("Check", len(checks), len(checks))
        return checks, last

    @property
    def _duplicates(self) -> int:
        return self.plan.duplicates * len(BUILT_IN)

    @property
    def _retries(self) -> int:
        flaky = len(self.plan.flaky_posts) + len(self.plan.flaky_pushes)
        return flaky + self.plan.dead_letters * len(RETRY_DELAYS)

    async def _write(self) -> None:
        plan = self.plan
        async with database.connection(self.rig.settings) as db:
            while self.written < plan.bulk:
                ids = list(range(self.written + 1, min(self.written + BATCH_POSTS, plan.bulk) + 1))
                columns = [list(map(plan.author_id, ids)), list(map(text_of, ids)), ids]
                await db.execute(_CREATE_POSTS, columns)
                await database.hint_relay(db)
                self.written += len(ids)
            await self._send_again(db)

    async def _send_again(self, db: database.Connection) -> None:
        """As a relay would that had died between the broker's confirm and its own commit."""
        wanted = [self.plan.doomed_posts + self.plan.flaky_posts, self.plan.duplicates]
        while True:
            events = dict(await (await db.execute(_FIRST_EVENTS, wanted)).fetchall())
            if len(events) == self.plan.duplicates:
                break
            await asyncio.sleep(0.05)
        async with db.transaction():
            await emit_many_async(db, "post.created", events.values(), event_ids=events)
        await database.hint_relay(db)

    async def _until(self, reached: Callable[[Progress], bool]) -> Progress:
        while True:
            began = time.monotonic()
            if reached(now := await self._look()):
                return now
            # Looking costs more as the tables grow, and must not slow down what it times.
            await asyncio.sleep(min(max(0.15, 10 * (time.monotonic() - began)), 1))

    async def _look(self) -> Progress:
        plan, show, now = self.plan, self.board.show, await read_progress(self.db)
        # Each of these ends with the bulk, and its count then goes on to take in the rest.
        for stage, done, total in (
            ("Posts", self.written, plan.bulk),
            ("Relay", now.published, plan.bulk + plan.duplicates),
            ("Timelines", now.fanned_out, plan.bulk - len(plan.doomed_posts)),
            ("Pushes", self.receiver.received, plan.bulk_pushes - len(plan.doomed_pushes)),
            ("Analytics", now.counted_posts, plan.bulk),
            ("Duplicates", now.duplicates // len(BUILT_IN), plan.duplicates),
            ("Retries", now.retries, self._retries),
            ("Dead letters", now.dead, plan.dead_letters),
        ):
            show(stage, done, total)
        return now

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            async with self.http.request(method, path, json=body) as reply:
                if reply.ok:
                    return await reply.json()
                problem = f"{reply.status} {await reply.text()}"
        except aiohttp.ClientError as error:
            problem = str(error)
        raise FanlineError(f"The demo's {method} {path} failed: {one_line(problem)}")
