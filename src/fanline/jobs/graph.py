"""The jobs of an app as a graph, checked before anything is scheduled."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from graphlib import CycleError, TopologicalSorter

from fanline import Consumer
from fanline.errors import UsageError
from fanline.jobs import Job, Parent
from fanline.jobs.schedule import Schedule
from fanline.store.jobs import Definition

_NEAREST_TICKS = 200
# Steps that drift through the hours, minutes and seconds, over more than a year.
_PROBES, _PROBE_GAP = 400, timedelta(hours=25, minutes=1, seconds=1)
# Far enough for a leap day, and for every way that weekdays fall in a month.
_HORIZON = timedelta(days=12 * 365)

Graph = dict[str, Definition]
"""By name, with parents before their children."""


def job_graph(consumers: Iterable[Consumer]) -> Graph:
    app = list(consumers)
    uses = Counter(name for consumer in app for name in consumer.jobs)
    jobs = {
        name if uses[name] == 1 else f"{consumer.name}:{name}": (consumer.name, job)
        for consumer in app
        for name, job in consumer.jobs.items()
    }
    graph = {}
    for name, (owner, job) in jobs.items():
        parents = tuple(sorted({_parent_name(job, parent, jobs) for parent in job.after}))
        others = tuple(consumer.name for consumer in app if job.name not in consumer.jobs)
        graph[name] = Definition(name, owner, job.schedule, parents, job.catch_up, others)
    try:
        order = list(TopologicalSorter({n: job.parents for n, job in graph.items()}).static_order())
    except CycleError as error:
        raise UsageError(
            f"Jobs wait for each other in a cycle: {' -> '.join(error.args[1])}. Take one of "
            "them out of an after=."
        ) from None
    for child in graph.values():
        for parent in (graph[name] for name in child.parents):
            ticks = () if child.schedule == parent.schedule else _sample(child.schedule)
            if tick := next((tick for tick in ticks if not parent.schedule.has(tick)), None):
                raise UsageError(
                    f"The job {child.name} is due at {tick:%Y-%m-%d %H:%M:%S}Z, but its parent "
                    f"{parent.name} is not. A job waits for its parents' run of the same tick, so "
                    "give both the same expression and tz."
                )
    return {name: graph[name] for name in order}


def ancestors(graph: Graph, name: str) -> set[str]:
    found = set(graph[name].parents)
    for job in reversed(graph.values()):  # Children come first.
        if job.name in found:
            found.update(job.parents)
    return found


def _parent_name(child: Job, parent: Parent, jobs: dict[str, tuple[str, Job]]) -> str:
    said = getattr(parent, "__name__", parent)
    names = [
        name
        for name, (owner, job) in jobs.items()
        if parent in (job.name, f"{owner}:{job.name}", job.function)
    ]
    if len(names) > 1:
        raise UsageError(
            f"The job {child.name} runs after {said!r:.80}, which is several jobs. Put "
            f"{' or '.join(map(repr, names))} in its after=."
        )
    if not names:
        raise UsageError(
            f"The job {child.name} runs after {said!r:.80}, which is no job. Mend its after=, or "
            "add the parent's consumer to FANLINE_APP."
        )
    return names[0]


def _sample(schedule: Schedule) -> Iterator[datetime]:
    tick = now = datetime.now(UTC)
    for _ in range(_NEAREST_TICKS):
        if (tick := schedule.after(tick)) > now + _HORIZON:
            break
        yield tick
    for probe in range(_PROBES):
        if (moment := now + probe * _PROBE_GAP) > tick:
            yield (tick := schedule.after(moment))
