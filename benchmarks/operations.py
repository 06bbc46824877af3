"""Times `fanline rewind`, and `status` and `trace` beside a large outbox, from start to exit.

python -m benchmarks.operations
"""

import asyncio
import time
from statistics import median

from benchmarks import light_app
from benchmarks.figures import Figure, conclude
from benchmarks.stage import Stage, new_stage
from fanline.cli.output import note

_REWOUND, _UNSENT = 40_000, 3_000_000
_CALLS = 5
_EMIT = """
    INSERT INTO fanline.outbox (event_type, payload)
    SELECT 'counted', json_build_object('n', n) FROM generate_series(1, %s) n
"""
_APPLIED = "SELECT sum(cardinality(numbers)) FROM applied"
_NEWEST = "SELECT event_id FROM fanline.outbox ORDER BY id DESC LIMIT 1"


async def seconds_of(stage: Stage, *command: str) -> float:
    child = stage.start(*command)
    if await child.wait(300) != 0:
        raise SystemExit(f"`fanline {child.name}` failed: {child.last_words}")
    return time.monotonic() - child.started_at


async def typical(stage: Stage, name: str, *command: str) -> Figure:
    times = [await seconds_of(stage, *command) for _ in range(_CALLS)]
    return Figure(name, median(times), "s")


async def rewinding(stage: Stage) -> Figure:
    await stage.db.execute(light_app.SCHEMA)
    running = [stage.start("relay"), stage.start("consume", "light")]
    await stage.db.execute(_EMIT, [_REWOUND])
    await stage.until("The first pass", _APPLIED, _REWOUND)
    began = time.monotonic()
    await seconds_of(stage, "rewind", "light", "--since", "1h", "--reprocess", "--yes")
    await stage.until("The rewind", _APPLIED, 2 * _REWOUND, every=0.05)
    took = time.monotonic() - began
    await asyncio.gather(*(child.stop() for child in running))
    return Figure(f"rewind of {_REWOUND:,}, to the last effect", took, "s")


async def measure() -> list[Figure]:
    async with new_stage(light_app.__file__) as stage:
        figures = [await rewinding(stage), await typical(stage, "status, empty outbox", "status")]
        note(f"Filling the outbox with {_UNSENT:,} events")
        await stage.db.execute(_EMIT, [_UNSENT])
        await stage.settle()
        return [
            *figures,
            await typical(stage, "status, full outbox", "status"),
            await typical(stage, "trace, full outbox", "trace", await stage.value(_NEWEST)),
        ]


if __name__ == "__main__":
    conclude(asyncio.run(measure()))
