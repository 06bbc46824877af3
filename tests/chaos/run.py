"""One run: a burst of events, a fault in the middle of it, and again; then the check."""

import asyncio
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

from fanline.errors import ServerAway
from fanline.lifecycle import in_background, task_group
from tests.chaos import faults
from tests.chaos.checker import check
from tests.chaos.concerns import Concerns
from tests.chaos.orders import MENDED_FILE
from tests.chaos.stage import set_up
from tests.chaos.traffic import Traffic
from tests.support.waiting import eventually

_WORKERS_SEEN = "SELECT count(*) >= 10 FROM fanline.workers WHERE seen_at > now() - interval '2s'"


@dataclass(frozen=True)
class Plan:
    seed: int
    events: int
    faults: int
    """0 is each one once."""
    only: tuple[str, ...] = ()
    """Only the faults whose name contains one of these."""
    bug: str = ""
    # RabbitMQ resends a dead-lettered message that was not confirmed after 180 s.
    patience: float = 240
    """Seconds without progress, after which what is missing counts as lost."""


async def run(plan, say):
    """Returns the verdict, the processes that ended by themselves, and the wrong concerns."""
    directory = Path(tempfile.mkdtemp(prefix="fanline-chaos-"))
    with ExitStack() as servers:
        async with set_up(servers, directory, bug=plan.bug) as stage:
            async with in_background(stage.keep_processes_running()):
                stage.concerns = Concerns(stage, say)
                traffic = Traffic(stage, Random(f"traffic {plan.seed}"))
                await _storm(plan, stage, traffic, say)
                verdict = await _settled(plan, stage, traffic.record, say)
                if not plan.bug:
                    has_poison = "poison" in traffic.record.kinds.values()
                    await stage.concerns.cleared(has_dead_letters=has_poison)
            record = traffic.record
            events = len(record.kinds) + sum(map(len, record.billed.values()))
            say(f"{events:,} events and {len(record.posts):,} posts had committed.")
    if (verdict.passed or plan.bug) and not (stage.gave_up or stage.concerns.wrong):
        shutil.rmtree(directory)
    else:
        say(f"The processes' logs are in {directory}.")
    return verdict, stage.gave_up, stage.concerns.wrong


async def _storm(plan, stage, traffic, say):
    random = Random(f"faults {plan.seed}")
    catalogue = {
        name: fault
        for name, fault in faults.catalogue(stage).items()
        if any(part in name for part in plan.only or [""])
    }
    names = faults.schedule(catalogue, plan.faults or len(catalogue), random)
    burst = -(-plan.events // len(names))
    enough = asyncio.Event()
    async with task_group() as group:
        group.create_task(traffic.post_until(enough))
        group.create_task(traffic.trickle_until(enough))
        for _writer in range(2):
            group.create_task(traffic.step_until(enough))
        for number, name in enumerate(names, 1):
            # A fault that met no work would prove nothing.
            await eventually(lambda: _workers_run(stage.pipeline), timeout=180)
            before = await _effects(stage.pipeline)
            writing = group.create_task(traffic.emit(burst))
            await _until_effects_pass(stage.pipeline, before)
            await asyncio.sleep(random.uniform(0, 0.1))
            say(f"{number:3}/{len(names)} {name}")
            if outcome := await catalogue[name](stage, random):
                say(f"       {outcome}")
            await writing
        await asyncio.gather(*stage.outages.values())
        enough.set()


async def _workers_run(pipeline):
    with suppress(ServerAway):  # A dozen processes that start at once can starve this one.
        return await pipeline.value(_WORKERS_SEEN)


async def _effects(pipeline):
    return await pipeline.value("SELECT count(*) FROM effects WHERE event_id !~ '^trickle'")


async def _until_effects_pass(pipeline, count):
    async def passed():
        return await _effects(pipeline) > count

    await eventually(passed, timeout=240)


async def _settled(plan, stage, record, say):
    verdict, changed, said = None, time.monotonic(), 0
    (stage.pipeline.directory / MENDED_FILE).touch()
    while True:
        await stage.pipeline.cli(
            "dlq", "replay", "--consumer", "orders", "--yes", "--no-wait", code=None
        )
        latest = await check(stage, record)
        if latest != verdict:
            verdict, changed = latest, time.monotonic()
        # Late copies are what could still double an effect, so all must have been consumed.
        unconsumed = await _unconsumed(stage.pipeline)
        if not verdict.lost and not unconsumed:
            return await check(stage, record)
        if time.monotonic() - said > 15:
            said = time.monotonic()
            say(f"Draining: {verdict.lost:,} effects to come, messages in {unconsumed}.")
        if time.monotonic() - changed > plan.patience:
            return verdict
        await asyncio.sleep(4)


async def _unconsumed(pipeline):
    """How many messages each place has, if it has any or does not say."""
    async with pipeline.management() as api:
        queues = (await api.get("/api/queues")).json()
    pending = """
        SELECT FROM fanline.outbox WHERE available_at < now() + interval '1 minute'
        UNION ALL SELECT FROM fanline.held
    """
    # Receipts never stop coming, and apply nothing.
    counts = {
        q["name"]: q.get("messages") for q in queues if not q["name"].endswith(".subscribers")
    }
    counts["PostgreSQL"] = len(await pipeline.rows(pending))
    return {place: count for place, count in counts.items() if count != 0}
