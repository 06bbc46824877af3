"""Sixteen of an app's writers. They start at a line of input, and print the seconds they took."""

import asyncio
import sys
import time
from uuid import uuid4

import asyncpg
import uvloop

from fanline import emit_async

WRITERS = 16


async def main(mode: str, commits_each: int, url: str) -> None:
    async def write(db: asyncpg.Connection) -> None:
        for n in range(commits_each):
            key = f"order:{uuid4()}"
            async with db.transaction():
                await emit_async(db, "counted", {"n": n}, key=key if mode == "keyed" else None)

    connections = [await asyncpg.connect(url) for _ in range(WRITERS)]
    print("ready", flush=True)
    input()
    began = time.perf_counter()
    await asyncio.gather(*map(write, connections))
    print(time.perf_counter() - began)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
