"""What the demo does, step by step."""

import asyncio
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
from psycopg.rows import namedtuple_row

from fanline import emit_many_async
from fanline.app import load_consumers
from fanline.errors import FanlineError
from fanline.lifecycle import in_background, repeat, task_group
from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.postgres.queries import fetch
from fanline.producers.app import app
from fanline.producers.demo.board import Board
from fanline.producers.demo.check import check_all
from fanline.producers.demo.plan import PAGE, Plan, text_of
from fanline.producers.demo.processes import RETRY_DELAYS, Processes
from fanline.producers.demo.receiver import Receiver
from fanline.producers.imports import import_file
from fanline.text import one_line
from fanline.topology.declare import declare_app

_BATCH_POSTS = 500
_CREATE_POSTS = """
    SELECT count(fanline.create_post(author_id, body, id))
    FROM unnest(%b::bigint[], %b::text[], %b::bigint[]) AS post (author_id, body, id)
"""
_FIRST_EVENTS = """
    SELECT event_id, payload FROM fanline.event_log
    WHERE event_type = 'post.created' AND (payload->>'post_id')::bigint <> ALL (%s::bigint[])
    ORDER BY published_at, id LIMIT %s
"""
_PROGRESS = """
    SELECT published, counted_posts, counted_pushes, duplicates, retries,
           -- A large audience's chunks have inbox rows too. One that waits holds its post back.
           greatest(0, (SELECT count(*) FROM fanline.inbox WHERE consumer = 'timeline') - chunks
               - (SELECT count(*) FROM fanline.outbox WHERE event_type = 'timeline.chunk'))
               AS fanned_out,
           (SELECT count(*) FROM fanline.dead_letters) AS dead,
           (SELECT count(*) FROM fanline.dead_letters JOIN fanline.inbox USING (consumer, event_id))
               AS replayed
    FROM (SELECT count(*) FILTER (WHERE event_type = 'post.created' AND target IS NULL)
                     AS published,
                 count(*) FILTER (WHERE event_type = 'timeline.chunk') AS chunks
          FROM fanline.event_log) log,
         (SELECT coalesce(sum(posts), 0)::bigint AS counted_posts,
                 coalesce(sum(pushes), 0)::bigint AS counted_pushes
          FROM fanline.hourly_totals) analytics,
         (SELECT coalesce(sum(count) FILTER (WHERE outcome = 'duplicate'), 0)::bigint AS duplicates,
                 coalesce(sum(count) FILTER (WHERE outcome = 'retried'), 0)::bigint AS retries
          FROM fanline.outcome_counts) outcomes
"""
_WORKERS_RUN = "SELECT 1 FROM fanline.workers HAVING count(*) = %s"
_ALL_DONE = """
    SELECT 1 WHERE NOT EXISTS (SELECT FROM fanline.outbox)
               AND NOT EXISTS (SELECT FROM fanline.consumers, fanline.outstanding(name))
"""
# The inbox row commits with the timeline's rows, and is there for a celebrity's post too.
_MS_TO_TIMELINE = """
    SELECT 1000 * date_part('epoch', clock_timestamp() - %s::timestamptz) FROM fanline.inbox
    WHERE consumer = 'timeline' AND event_id = %s
"""


class Demo:
    _db: database.Connection

    def __init__(self, plan: Plan, processes: Processes, board: Board) -> None:
        self._plan = plan
        self._processes = processes
        self._board = board
        self._receiver = Receiver(plan)
        self._written = 0
        flaky = len(plan.flaky_posts) + len(plan.flaky_pushes)
        self._retries = flaky + plan.dead_letters * len(RETRY_DELAYS)

    async def run(self, graph_file: Path | None) -> dict[str, Any]:
        """Returns the report, as `--json` prints it."""
        processes, board = self._processes, self._board
        board.moved_at = time.monotonic()  # Installing the servers may have taken minutes.
        patient = httpx.AsyncHTTPTransport(retries=8, trust_env=False)  # `serve` may start last.
        url = f"http://127.0.0.1:{processes.port}"
        self._http = httpx.AsyncClient(base_url=url, transport=patient, timeout=None)
        async with self._receiver.listening() as webhooks_at, self._http:
            try:
                watching = in_background(repeat(lambda: processes.watch(board), 0.5))
                async with watching, database.connection(processes.settings) as self._db:
                    await self._set_up(graph_file, webhooks_at)
                    return await self._post_and_check()
            except FanlineError:
                await processes.watch(board)  # A death explains more than what it made fail.
                raise
            finally:
                for child in processes.children:  # There is nothing on these servers to keep.
                    child.kill()

    async def _set_up(self, graph_file: Path | None, webhooks_at: str) -> None:
        plan, processes, show = self._plan, self._processes, self._board.show
        await migrate(self._db)
        await declare_app(processes.settings, load_consumers(app.consumers.values()).values())
        show("Servers", 3, 3)
        faults = json.dumps([plan.flaky_posts, plan.doomed_posts])
        (processes.directory / "faults.json").write_text(faults)
        processes.start(webhooks_at=webhooks_at)

        def show_import(rows: int, _total: int | None) -> None:
            self._board.moved_at = time.monotonic()  # Rows that repeat can outnumber the follows.
            show("Follows", min(rows, plan.follows - 1), plan.follows)

        if graph_file is None:
            graph_file = processes.directory / "follows.txt"
            edges = (f"{each} {user}\n" for user in plan.graph for each in plan.graph[user])
            graph_file.write_text("".join(edges))
        show_import(0, None)
        summary = await import_file(self._db, "follows", graph_file, on_progress=show_import)
        show("Follows", summary.imported, summary.imported)

        show("Processes")
        await self._rows(_WORKERS_RUN, [len(app.consumers)], every=0.1)
        show("Processes", len(processes.children), len(processes.children))
        for done, user in enumerate(plan.devices, 1):
            device = {"provider": "webhook", "address": f"http://{webhooks_at}/{user}"}
            registered = await self._call("POST", f"/users/{user}/devices", device)
            self._receiver.secrets[user] = registered["secret"]
            show("Devices", done, len(plan.devices))

    async def _post_and_check(self) -> dict[str, Any]:
        plan, show = self._plan, self._board.show
        cpu_before, began = self._processes.cpu_seconds(), time.monotonic()
        async with task_group() as group:
            group.create_task(self._write_in_bulk())
            await self._until(
                lambda now: (
                    now.fanned_out >= plan.bulk - len(plan.doomed_posts)
                    and now.counted_posts >= plan.bulk
                    and now.counted_pushes >= plan.bulk_pushes - len(plan.doomed_pushes)
                )
            )
            seconds = time.monotonic() - began
        cpu_after = self._processes.cpu_seconds()
        await self._replay()
        latency = await self._post_one_by_one()

        show("Check")
        await self._rows(_ALL_DONE, every=0.2)
        duplicates = plan.duplicates * len(app.consumers)  # The workers report once a second.
        end = await self._until(lambda n: n.duplicates >= duplicates and n.retries >= self._retries)
        pages = {}
        for reader in plan.readers:
            page = await self._call("GET", f"/users/{reader}/timeline?limit={PAGE}")
            pages[reader] = [int(post["id"]) for post in page["posts"]]
        checks = await check_all(self._db, plan, self._receiver, pages)
        show("Check", len(checks), len(checks))
        found = {check.name: check.found for check in checks}
        return {
            "ok": all(check.passed for check in checks),
            "users": len(plan.graph),
            "follows": found["follows"],
            "posts": found["posts"],
            "timeline_rows": found["timeline rows"],
            "pushes": found["pushes received"],
            "duplicates_skipped": end.duplicates,
            "retries": end.retries,
            "dead_letters_replayed": end.replayed,
            "timed_posts": plan.bulk,
            "timed_seconds": round(seconds, 2),
            "posts_per_second": round(plan.bulk / seconds),
            "latency": latency,
            "checks": checks,
            "processes": self._processes.usage(cpu_before, cpu_after),
        }

    async def _write_in_bulk(self) -> None:
        plan = self._plan
        async with database.connection(self._processes.settings) as db:
            for first in range(1, plan.bulk + 1, _BATCH_POSTS):
                ids = list(range(first, min(first + _BATCH_POSTS, plan.bulk + 1)))
                columns = [list(map(plan.author, ids)), list(map(text_of, ids)), ids]
                await db.execute(_CREATE_POSTS, columns)
                self._written += len(ids)
            # Sends some again, like a relay that died between the broker's confirm and its commit.
            wanted = [plan.doomed_posts + plan.flaky_posts, plan.duplicates]
            events: dict[str, object] = {}
            while len(events) < plan.duplicates:
                await asyncio.sleep(0.05)
                events = dict(await fetch(db, _FIRST_EVENTS, wanted))
            async with db.transaction():
                await emit_many_async(db, "post.created", events.values(), event_ids=events)

    async def _replay(self) -> None:
        dead = self._plan.dead_letters
        await self._until(lambda now: now.dead >= dead)
        self._board.show("Replay", 0, dead)
        (self._processes.directory / "mended").touch()
        self._receiver.doomed.clear()
        await self._processes.run("dlq", "replay", "--all", "--yes")
        await self._until(lambda now: now.replayed >= dead)
        self._board.show("Replay", dead, dead)

    async def _post_one_by_one(self) -> dict[str, float] | None:
        """Times each post from its transaction to the timelines, by PostgreSQL's clock."""
        plan, waits = self._plan, list[float]()
        self._board.show("Latency", 0, plan.posts - plan.bulk)
        for post_id in range(plan.bulk + 1, plan.posts + 1):
            post = {"id": post_id, "author_id": plan.author(post_id), "body": text_of(post_id)}
            made = await self._call("POST", "/posts", post)
            arrival = [made["created_at"], made["event_id"]]
            waits += (await self._rows(_MS_TO_TIMELINE, arrival, every=0.001))[0]
            self._written += 1
            self._board.show("Latency", len(waits), plan.posts - plan.bulk)
        if not waits:
            return None
        p50, p99 = (sorted(waits)[math.ceil(share * len(waits)) - 1] for share in (0.5, 0.99))
        return {"posts": len(waits), "p50_ms": round(p50, 1), "p99_ms": round(p99, 1)}

    async def _rows(self, query: str, parameters: Any = None, *, every: float) -> list[Any]:
        """Repeats the query until it has some."""
        while not (rows := await fetch(self._db, query, parameters)):
            await asyncio.sleep(every)
        return rows

    async def _until(self, reached: Callable[[Any], bool]) -> Any:
        """Shows the pipeline's progress until a row of `_PROGRESS` meets the condition."""
        plan, cursor = self._plan, self._db.cursor(row_factory=namedtuple_row)
        while True:
            began = time.monotonic()
            now: Any = await (await cursor.execute(_PROGRESS, prepare=False)).fetchone()
            # Each of these ends with the bulk, and its count then goes on to take in the rest.
            for stage, done, total in (
                ("Posts", self._written, plan.bulk),
                ("Relay", now.published, plan.bulk + plan.duplicates),
                ("Timelines", now.fanned_out, plan.bulk - len(plan.doomed_posts)),
                ("Pushes", self._receiver.received, plan.bulk_pushes - len(plan.doomed_pushes)),
                ("Analytics", now.counted_posts, plan.bulk),
                ("Duplicates", now.duplicates // len(app.consumers), plan.duplicates),
                ("Retries", now.retries, self._retries),
                ("Dead letters", now.dead, plan.dead_letters),
            ):
                self._board.show(stage, done, total)
            if reached(now):
                return now
            # The query costs more as the tables grow, and must not slow down what it times.
            await asyncio.sleep(min(max(0.15, 10 * (time.monotonic() - began)), 1))

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            if (reply := await self._http.request(method, path, json=body)).is_success:
                return reply.json()
            problem = f"{reply.status_code} {reply.text}"
        except httpx.TransportError as error:
            problem = repr(error)
        raise FanlineError(f"The demo's {method} {path} failed: {one_line(problem)}")
