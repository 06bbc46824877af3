"""Measures a celebrity's post, a forced fan-out and a timeline page, on throwaway servers.

python -m benchmarks.feeds [--graph FILE] [--quick]
"""

import argparse
import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx

from benchmarks.figures import Figure, conclude
from benchmarks.stage import Stage, new_stage
from fanline.cli.output import note
from fanline.producers.imports import follow_pairs

BATCH = 50_000
ROUNDS = 3
PAGE_READS = 300
PATIENCE_SECONDS = 120
# Ids that no follower has.
STAR, ORDINARY = 10**12, 10**12 + 1

_BARE_FAN_OUT = """
    INSERT INTO fanline.timeline_entries (user_id, post_id)
    SELECT follower_id, %s FROM fanline.follows WHERE followee_id = %s
    ORDER BY follower_id ON CONFLICT DO NOTHING
"""
_IS_STORED = "SELECT count(*) FROM fanline.timeline_entries WHERE user_id = %s AND post_id = %s"
_IMPORT_POSTS = """
    SELECT count(*) FROM fanline.import_posts(
        %b::bigint[], %b::bigint[], array_fill(repeat('x', 140), ARRAY[%s::integer]), NULL)
"""

Edge = tuple[int, int]


@dataclass(frozen=True)
class Rig:
    stage: Stage
    api: httpx.AsyncClient

    async def follow(self, edges: Sequence[Edge]) -> None:
        query = "SELECT count(*) FROM fanline.import_follows(%b::bigint[], %b::bigint[], NULL)"
        for start in range(0, len(edges), BATCH):
            await self.stage.value(
                query, *map(list, zip(*edges[start : start + BATCH], strict=True))
            )

    async def post(self, author: int) -> int:
        response = await self.api.post("/posts", json={"author_id": author, "body": "hello"})
        return int(response.raise_for_status().json()["id"])

    async def page(self, reader: int) -> list[int]:
        response = await self.api.get(f"/users/{reader}/timeline")
        return [int(post["id"]) for post in response.raise_for_status().json()["posts"]]

    async def until_stored(self, reader: int, post: int) -> None:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not await self.stage.value(_IS_STORED, reader, post):
                await asyncio.sleep(0.01)


@asynccontextmanager
async def new_rig() -> AsyncIterator[Rig]:
    async with new_stage("timeline") as stage:
        stage.start("relay")
        stage.start("consume", "timeline")
        serve = stage.start("serve", "--port", "0")
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", serve.last_words)):
                await asyncio.sleep(0.05)
        async with httpx.AsyncClient(base_url=url[0], trust_env=False, timeout=60) as api:
            yield Rig(stage, api)


async def seconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def large_audience(rig: Rig, followers: int) -> list[Figure]:
    note(f"Importing {followers:,} followers")
    await rig.follow([(0, ORDINARY), *((follower, STAR) for follower in range(followers))])
    await rig.until_stored(0, await rig.post(ORDINARY))
    await rig.stage.settle()

    async def post_and_read() -> None:
        post = await rig.post(STAR)
        for reader in (0, followers // 2, followers - 1):
            assert post in await rig.page(reader), f"follower {reader} cannot read the post"

    readable = max([await seconds(post_and_read()) for _ in range(ROUNDS)])

    async def ordinary_post() -> None:
        await rig.until_stored(0, await rig.post(ORDINARY))

    async def forced_fan_out() -> None:
        post = await rig.post(STAR)
        await rig.until_stored(0, post)
        meanwhile.append(await seconds(ordinary_post()))
        await rig.until_stored(followers - 1, post)

    await rig.stage.db.execute("UPDATE fanline.feed_settings SET celebrity_followers = 2000000000")
    meanwhile: list[float] = []
    bare: list[float] = []
    forced: list[float] = []
    contenders: list[tuple[list[float], Callable[[], Awaitable[object]]]] = [
        (bare, lambda: rig.stage.db.execute(_BARE_FAN_OUT, [0, STAR])),
        (forced, forced_fan_out),
    ]
    for number in range(ROUNDS):
        note(f"Fanning out, round {number + 1} of {ROUNDS}")
        for times, contender in contenders:
            await rig.stage.db.execute("TRUNCATE fanline.timeline_entries")
            await rig.stage.db.execute("CHECKPOINT")
            times.append(await seconds(contender()))
            stored = await rig.stage.value("SELECT count(*) FROM fanline.timeline_entries")
            # The workers also store the author's own entry, and two for the ordinary post.
            assert stored == followers + (3 if times is forced else 0), f"{stored:,} entries"
    return [
        Figure(f"post to {followers:,} followers, then read by three, slowest", readable, "s", 1),
        Figure("fan-out as one bare statement", median(bare), "s"),
        Figure("fan-out forced through the pipeline", median(forced), "s"),
        Figure("  against the bare statement", median(forced) / median(bare), "times", 1.5),
        Figure("ordinary post meanwhile, slowest", max(meanwhile), "s", 1),
    ]


async def pages(rig: Rig, edges: Sequence[Edge], sizes: tuple[int, int]) -> list[Figure]:
    note(f"Importing {len(edges):,} follows")
    await rig.follow(edges)
    users = sorted({user for edge in edges for user in edge})
    following = Counter(follower for follower, _ in edges)
    [(busiest, most)] = following.most_common(1)
    typical = min(following, key=lambda user: (abs(following[user] - 10), user))
    draw = random.Random(1)
    figures, costs, posts = [], [], 0
    for size in sizes:
        note(f"Importing posts, up to {size:,}")
        while posts < size:
            ids = list(range(posts + 1, min(posts + BATCH, size) + 1))
            await rig.stage.value(_IMPORT_POSTS, ids, draw.choices(users, k=len(ids)), len(ids))
            posts = ids[-1]
        await rig.stage.settle()
        assert len(await rig.page(busiest)) == 20, "the busiest user's page is not full"
        # Alternating spreads the machine's noise over both.
        reads = [
            (await seconds(rig.page(busiest)), await seconds(rig.page(typical)))
            for _ in range(PAGE_READS)
        ]
        heavy, light = (1000 * median(times) for times in zip(*reads, strict=True))
        costs.append(heavy)
        figures += [
            Figure(f"page at {size:,} posts, following {following[typical]}", light, "ms"),
            Figure(f"page at {size:,} posts, following {most:,}", heavy, "ms"),
            Figure("  against the former", heavy / light, "times", 2),
        ]
    growth = Figure(f"  against {sizes[0]:,} posts", costs[1] / costs[0], "times", 1.2)
    return [*figures, growth]


def made_up_graph(users: int) -> list[Edge]:
    """Ten follows a user on average, with a long tail at both ends."""
    draw = random.Random(users).random
    pairs = {(int(users * draw() ** 2), int(users * draw() ** 2)) for _ in range(10 * users)}
    return sorted(pair for pair in pairs if pair[0] != pair[1])


async def measure(graph: Path | None, scale: int) -> list[Figure]:
    edges = list(follow_pairs(graph)) if graph else made_up_graph(80_000 // scale)
    async with new_rig() as rig:
        figures = await large_audience(rig, 1_000_000 // scale)
    async with new_rig() as rig:
        return figures + await pages(rig, edges, (100_000 // scale, 1_000_000 // scale))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=Path, help="an edge list; by default a made-up graph")
    parser.add_argument("--quick", action="store_true", help="a tenth of the followers and posts")
    arguments = parser.parse_args()
    if arguments.graph and not arguments.graph.is_file():
        parser.error(f"there is no file {arguments.graph}")
    conclude(asyncio.run(measure(arguments.graph, 10 if arguments.quick else 1)))


if __name__ == "__main__":
    main()
