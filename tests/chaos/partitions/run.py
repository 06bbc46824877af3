"""One run: rounds of faults under steady traffic, each followed by a probe; then the check."""

import asyncio
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from fanline.lifecycle import task_group
from tests.chaos.partitions import checker, schedule
from tests.chaos.partitions.faults import FAULTS, full_disk, replay_doomed
from tests.chaos.partitions.probing import Probe, unfinished
from tests.chaos.partitions.stage import OF_THE_POISON, set_up
from tests.chaos.partitions.workload import OTHER
from tests.chaos.partitions.writer import HURRY_FILE, RECORD_FILE
from tests.support.waiting import eventually

RECOVERY_SECONDS = 60
_START_SECONDS = 180


@dataclass(frozen=True)
class Plan:
    seed: int
    faults: int
    long_share: float = 0.1
    only: tuple[str, ...] = ()
    """Only the faults whose name contains one of these."""
    bug: str = ""
    # RabbitMQ resends a dead-lettered message that was not confirmed after 180 s.
    patience: float = 240
    """Seconds without progress, after which what is missing counts as lost."""


@dataclass
class Outcome:
    violations: dict = field(default_factory=dict)
    recoveries: list = field(default_factory=list)
    """For each fault its name, and the seconds from the end of its round until work flowed."""
    counts: Counter = field(default_factory=Counter)


async def run(new_network, plan, say):
    directory, outcome = Path(tempfile.mkdtemp(prefix="fanline-partitions-")), Outcome()
    say(f"Seed {plan.seed}: starting the servers and the services in {directory}.")
    async with set_up(new_network(directory), plan) as stage:
        probes = [Probe(stage, service) for service in OTHER]
        if late := await unfinished(probes, _START_SECONDS):
            raise RuntimeError(f"Without any fault, {late[0].service} lacks {late[0].missing}.")
        await eventually(stage.have_all_started, timeout=_START_SECONDS)
        writers = stage.start_writers()
        records = [host.directory / RECORD_FILE for host in stage.app_hosts]
        await eventually(lambda: all(map(Path.exists, records)), timeout=_START_SECONDS)
        await _storm(plan, stage, outcome, say)
        if not all(writer.running for writer in writers):
            raise RuntimeError(f"A writer has ended. Its log is in {directory}.")
        await stage.stop(writers)
        found = await _settled(plan, stage, say)
        if not (found or stage.violations):
            await _until_calm(stage)
        outcome.violations = {**found, **stage.violations}
        outcome.counts = Counter(checker.told(stage).values())
        for service in OTHER:
            [(events,)] = await stage.databases.rows(service, "SELECT count(*) FROM written")
            outcome.counts["events"] += events
        calls = [call.id for call in stage.outside.calls]
        outcome.counts["repeated calls"] = len(calls) - len(set(calls))
        if outcome.violations and not plan.bug:
            await stage.databases.dump(OTHER)
            clock = f"Add {time.time() - time.monotonic()} to a time for seconds since 1970."
            (directory / "calls.log").write_text("\n".join(map(str, [clock, *stage.outside.calls])))
    if outcome.violations and not plan.bug:
        say(f"The logs and dumps of the databases are in {directory}.")
    else:
        shutil.rmtree(directory)
    return outcome


async def _storm(plan, stage, outcome, say):
    faults = [
        fault
        for fault in FAULTS.values()
        if any(part in fault.name for part in plan.only or [""])
        and (fault.strike is not full_disk or stage.network.has_disks)
    ]
    if not faults:
        raise RuntimeError(f"No fault that can strike here has {plan.only} in its name.")
    rounds = schedule.rounds(faults, plan.faults, plan.seed, plan.long_share)
    for number, strikes in enumerate(rounds, 1):
        longest = max(strike.seconds for strike in strikes)
        names = "; ".join(strike.fault.name for strike in strikes)
        say(f"{number:2}/{len(rounds)} at {time.strftime('%T')}, for {longest:.0f} s: {names}")
        async with task_group() as group:
            group.create_task(_hurry_writers(stage, strikes))
            for strike in strikes:
                group.create_task(_strike(stage, strike))
            if longest >= schedule.LONG_SECONDS:
                group.create_task(_watch_long_round(stage, strikes, say))
        probes = [Probe(stage, service) for service in OTHER]
        for probe in await unfinished(probes, RECOVERY_SECONDS):
            stage.violations["stalled"].append(f"After round {number}, no {probe.missing}.")
        if await unfinished(probes, 0 if plan.bug else plan.patience):
            return
        seconds = max(probe.task.result() for probe in probes)
        say(f"      Work flowed {seconds:.1f} s after the end.")
        outcome.recoveries += [(strike.fault.name, seconds) for strike in strikes]


async def _hurry_writers(stage, strikes):
    (file := stage.desk.directory / HURRY_FILE).touch()
    await asyncio.sleep(max(strike.after for strike in strikes) + 2)
    file.unlink()


async def _strike(stage, strike):
    await asyncio.sleep(strike.after)
    await strike.fault.strike(stage, Random(strike.seed), strike.seconds)


async def _watch_long_round(stage, strikes, say):
    """Work that has stood for a minute must show. With enough servers left, none may stand."""
    await asyncio.sleep(max(strike.after for strike in strikes) + 2)
    probes = [Probe(stage, service) for service in OTHER]
    standing = await unfinished(probes, RECOVERY_SECONDS)
    if all(strike.fault.is_bearable for strike in strikes):
        for probe in standing:
            stage.violations["stalled"].append(f"With servers to spare, no {probe.missing}.")
    for probe in standing:
        # What stands between the services may show on either side.
        kinds = set().union(*await asyncio.gather(*(stage.concerns(s, stage.desk) for s in OTHER)))
        say(f"      {probe.service} stands, and status names {', '.join(sorted(kinds)) or None}.")
        if not kinds and not probe.task.done():
            stage.violations["falsely calm"].append(f"For a minute, no {probe.missing}.")


async def _settled(plan, stage, say):
    last_tick, missing, changed = time.time(), None, time.monotonic()
    while True:
        await asyncio.gather(*(replay_doomed(stage, service) for service in OTHER))
        found = await checker.check(stage, last_tick)
        if len(found.get("lost", ())) != missing:
            missing, changed = len(found.get("lost", ())), time.monotonic()
            say(f"{missing:,} effects are still to come. {''.join(found.get('lost', ())[:1])}")
        if not missing or time.monotonic() - changed > plan.patience:
            break
        await asyncio.sleep(2)
    # A late copy could still double an effect. A probe comes after those that are in a lane.
    await unfinished(
        [Probe(stage, service) for service in OTHER], 1 if missing else RECOVERY_SECONDS
    )
    return await checker.check(stage, last_tick)


async def _until_calm(stage):
    deadline = time.monotonic() + RECOVERY_SECONDS
    for service in OTHER:
        while kinds := await stage.concerns(service, stage.desk, but_for=OF_THE_POISON):
            if time.monotonic() > deadline:
                stage.violations["stalled"].append(
                    f"When all is done, {service} still has {kinds}."
                )
                break
            await asyncio.sleep(2)
