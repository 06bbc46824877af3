"""Who runs when, and which runs are repeated because the machine was not all there."""

import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.measured import Measured
from benchmarks.compare.results import Results
from benchmarks.compare.run import Disqualified
from benchmarks.compare.workloads import WORKLOADS
from fanline.cli.output import note


@dataclass(frozen=True)
class Turn:
    round: int
    workload: str
    contender: str

    def __str__(self) -> str:
        return f"Round {self.round}, {self.workload}, {self.contender}"


def turns(
    workloads: Sequence[str], contenders: Sequence[str], rounds: int | None
) -> Iterator[Turn]:
    """Each round has another order, so that no contender always has the same neighbour."""
    for number in range(1, (rounds or max(each.rounds for each in WORKLOADS.values())) + 1):
        for name in workloads:
            workload = WORKLOADS[name]
            if number > (rounds or workload.rounds):
                continue
            able = [each for each in contenders if workload.job in CONTENDERS[each].jobs]
            if not workload.has_rivals:
                able = [each for each in able if each == "fanline"]
            elif number > 1 and not rounds:
                able = [each for each in able if each in ("fanline", *workload.held_against)]
            random.Random(f"{number} {name}").shuffle(able)
            yield from (Turn(number, name, contender) for contender in able)
            if workload.baseline and workload.baseline not in workloads and "fanline" in able:
                yield Turn(number, workload.baseline, "fanline")


async def play(
    schedule: Sequence[Turn], measure: Callable[[Turn], Awaitable[Measured]], repeat_seconds: float
) -> Results:
    """Of a turn's runs, the one that lost the least CPU counts, whatever its figure."""
    results = Results()
    kept: dict[Turn, Measured] = {}

    async def take(turn: Turn) -> None:
        began = time.monotonic()
        try:
            measured = await measure(turn)
        except Disqualified as fault:
            kept.pop(turn, None)
            results.faults.append(f"{turn}: {fault}")
            note(f"{turn}: does not count, because {fault}")
        else:
            note(f"{turn}, in {time.monotonic() - began:.0f} s: {measured}")
            kept[turn] = min(kept.get(turn, measured), measured, key=lambda run: run.stolen_share)

    for turn in schedule:
        await take(turn)
    deadline = time.monotonic() + repeat_seconds
    while time.monotonic() < deadline and (again := [t for t in kept if kept[t].disturbed]):
        note(f"Repeating {len(again)} runs from which the host took CPU")
        for turn in sorted(again, key=lambda each: -kept[each].stolen_share):
            if time.monotonic() < deadline:
                await take(turn)
    for turn, measured in kept.items():
        results.add(turn.contender, measured)
    return results
