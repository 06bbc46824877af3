"""What the charts show: the last hour of samples, the last day folded from them, and marks."""

import math
import re
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import Literal

from fanline.postgres.database import Connection
from fanline.postgres.queries import fetch
from fanline.store import samples
from fanline.store.samples import Plotted, Point, Sample

Span = Literal["hour", "day"]

MAX_POINTS = 360
DAY_STEP_SECONDS = samples.DAY_SECONDS // MAX_POINTS
_MIN_STEP_SECONDS = 3  # Workers report once a second, so a shorter step would jitter.
_GAP_SECONDS = 30

_MARKS = """
    SELECT at, chart, kind, text FROM fanline.marks WHERE at > now() - %s * interval '1 second'
"""
# A replay's first events tell whose letters it sent, where its filters do not.
_REPLAYS = """
    SELECT at, selection, letters, actor, ARRAY(
        SELECT DISTINCT target FROM (
            SELECT target, headers FROM fanline.event_log
            WHERE published_at >= at AND published_at < at + interval '10 seconds'
            ORDER BY published_at LIMIT 1000) sent
        WHERE target IS NOT NULL AND headers ->> 'fanline-replay' = action.id::text)
    FROM (SELECT * FROM fanline.dead_letter_actions
          WHERE action = 'replay' AND at > now() - %s * interval '1 second'
          ORDER BY id DESC LIMIT 100) action
"""


@dataclass(frozen=True)
class Mark:
    at: datetime
    consumer: str | None
    """None for a replay whose consumers are not known."""
    kind: Literal["pause", "resume", "replay", "version"]
    text: str


@dataclass(frozen=True)
class Charts:
    span: Span
    points: list[Point]
    marks: list[Mark]


async def read_charts(db: Connection, span: Span) -> Charts:
    if span == "hour":
        points = plot_points(await samples.history(db))
        return Charts(span, points, await _marks(db, samples.KEPT_SECONDS))
    folded = await samples.day_points(db)
    rest = await samples.since_last_point(db)
    points = [*folded, *_steps(rest, DAY_STEP_SECONDS, to_the_end=True)]
    for index, (before, point) in enumerate(pairwise(points), 1):
        if (point.at - before.at).total_seconds() > 2 * DAY_STEP_SECONDS:
            points[index] = replace(point, after_gap=True)
    return Charts(span, points, await _marks(db, samples.DAY_SECONDS))


async def fold_day(db: Connection) -> None:
    """Keeps each full step of the samples that is not kept yet."""
    for point in _steps(await samples.since_last_point(db), DAY_STEP_SECONDS):
        await samples.record_point(db, point)


def plot_points(sampled: list[Sample]) -> list[Point]:
    covered = (sampled[-1].at - sampled[0].at).total_seconds() if sampled else 0
    return _steps(sampled, max(math.ceil(covered / (MAX_POINTS - 1)), _MIN_STEP_SECONDS))


def _steps(sampled: list[Sample], step: int, *, to_the_end: bool = False) -> list[Point]:
    points, run = [], sampled[:1]
    for sample in sampled[1:]:
        run.append(sample)
        if (sample.at - run[0].at).total_seconds() >= step or (
            to_the_end and sample is sampled[-1]
        ):
            points.append(_point(run))
            run = [sample]
    return points


def _point(run: list[Sample]) -> Point:
    """Rates are averaged over the step. Depths are its highest, so that no spike is lost."""
    consumers = {}
    for name, last in run[-1].consumers.items():
        first, *later = [sample for sample in run if name in sample.consumers]
        if rates := samples.rates_between(first, run[-1], name):
            before, seen = first.consumers[name], [sample.consumers[name] for sample in later]
            calls, seconds = last.calls - before.calls, last.seconds - before.seconds
            consumers[name] = Plotted(
                done=round(rates.done, 3),
                failed=round(rates.failed, 3),
                backlog=max(each.backlog for each in seen),
                retrying=max(each.retrying for each in seen),
                lag=max((each.lag for each in seen if each.lag is not None), default=None),
                handler_seconds=round(seconds / calls, 6) if calls > 0 else None,
            )
    return Point(
        at=run[-1].at,
        after_gap=any((b.at - a.at).total_seconds() > _GAP_SECONDS for a, b in pairwise(run)),
        outbox=max(sample.outbox for sample in run[1:]),
        shedding_level=max(sample.level for sample in run[1:]),
        consumers=consumers,
    )


async def _marks(db: Connection, seconds: int) -> list[Mark]:
    marks = [Mark(*row) for row in await fetch(db, _MARKS, [seconds])]
    for at, selection, letters, actor, sent_to in await fetch(
        db, _REPLAYS, [seconds], prepare=False
    ):
        text = f"{letters:,} dead letter{'s' * (letters != 1)} replayed by {actor}"
        names = sent_to or re.findall(r"(?:^| )consumer=(\S+)", selection)[:1] or [None]
        marks += [Mark(at, name, "replay", text) for name in names]
    return sorted(marks, key=lambda mark: mark.at)
