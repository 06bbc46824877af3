"""Sixteen of an app's writers. Prints how many transactions they commit in a second."""

import asyncio
import sys
import time
from uuid import uuid4

import asyncpg
import uvloop

from fanline import emit_async

WRITERS = 16


async def main(mode: str, url: str, commits: int) -> None:
    async def write(db: asyncpg.Connection) -> None:
        for n in range(commits // WRITERS):
            key = f"order:{uuid4()}"
            async with db.transaction():
                await emit_async(db, "counted", {"n": n}, key=key if mode == "keyed" else None)

    connections = [await asyncpg.connect(url) for _ in range(WRITERS)]
    began = time.perf_counter()
    await asyncio.gather(*map(write, connections))
    print(commits // WRITERS * WRITERS / (time.perf_counter() - began))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
