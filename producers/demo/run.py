"""Sets the demo up, tells its story, and sums it up."""

import math
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from fanline.app import BUILT_IN, load_consumers
from fanline.errors import FanlineError
from fanline.lifecycle import in_background
from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.producers.demo import faults
from fanline.producers.demo.board import Board
from fanline.producers.demo.check import Check
from fanline.producers.demo.graph import Graph, power_law_pairs
from fanline.producers.demo.plan import Plan
from fanline.producers.demo.receiver import Receiver
from fanline.producers.demo.rig import Rig, Usage, require_running, watch
from fanline.producers.demo.story import Story
from fanline.producers.imports import follow_pairs
from fanline.topology.declare import declare_app


@dataclass(frozen=True)
class Latency:
    posts: int
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Latency | None":
        if not (ranked := sorted(seconds)):
            return None
        p50, p99 = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.99))
        return cls(len(ranked), round(p50 * 1000, 1), round(p99 * 1000, 1))


@dataclass(frozen=True)
class Report:
    ok: bool
    users: int
    follows: int
    posts: int
    timeline_rows: int
    pushes: int
    duplicates_skipped: int
    retries: int
    dead_letters_replayed: int
    timed_posts: int
    timed_seconds: float
    posts_per_second: int
    latency: Latency | None
    checks: list[Check]
    processes: list[Usage]


def make_plan(graph_file: Path | None, posts: int) -> Plan:
    return Plan(Graph(follow_pairs(graph_file) if graph_file else power_law_pairs()), posts)


async def run_demo(plan: Plan, graph_file: Path | None, rig: Rig, board: Board) -> Report:
    async with AsyncExitStack() as stack:
        receiver = Receiver(plan)
        await stack.enter_async_context(receiver.listening())
        stack.callback(rig.kill)  # There is nothing on these servers to finish or to keep.
        try:
            async with (
                in_background(watch(board, rig.children, rig.servers)),
                database.connection(rig.settings) as db,
                aiohttp.ClientSession(f"http://127.0.0.1:{rig.port}") as http,
            ):
                return await _tell(Story(plan, rig, board, receiver, db, http), graph_file)
        except FanlineError:
            # A death explains more than what failed because of it.
            require_running(rig.children, rig.servers)
            raise


async def _tell(story: Story, graph_file: Path | None) -> Report:
    plan, rig = story.plan, story.rig
    await migrate(story.db)
    await declare_app(rig.settings, load_consumers(BUILT_IN).values())
    story.board.finish("Servers")
    faults.plant(rig.directory, flaky=plan.flaky_posts, doomed=plan.doomed_posts)
    rig.start(webhooks_at=story.receiver.address)
    if graph_file is None:
        graph_file = rig.directory / "follows.txt"
        plan.graph.write(graph_file)
    await story.import_follows(graph_file)
    await story.await_processes()
    await story.register_devices()

    before = rig.cpu_seconds()
    seconds = await story.post_in_bulk()
    cpu_seconds = {name: spent - before[name] for name, spent in rig.cpu_seconds().items()}
    await story.replay()
    waits = await story.post_one_by_one()
    checks, progress = await story.check()

    found = {check.name: check.found for check in checks}
    return Report(
        ok=all(check.passed for check in checks),
        users=plan.graph.users,
        follows=found["follows"],
        posts=found["posts"],
        timeline_rows=found["timeline rows"],
        pushes=found["pushes received"],
        duplicates_skipped=progress.duplicates,
        retries=progress.retries,
        dead_letters_replayed=progress.revived,
        timed_posts=plan.bulk,
        timed_seconds=round(seconds, 2),
        posts_per_second=round(plan.bulk / seconds),
        latency=Latency.of(waits),
        checks=checks,
        processes=rig.usage(cpu_seconds),
    )
