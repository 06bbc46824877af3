"""A job is its consumer and its name. This finds it by what people say, and picks its stored name.

The stored name is the job's own where that is free, and otherwise CONSUMER:NAME. It never changes,
since event ids are made of it.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain, count

from fanline.errors import UsageError
from fanline.jobs.scheduling.graph import Definition, Graph


def with_stored_names(graph: Graph, stored: Collection[Definition]) -> Graph:
    """An app's graph under the names that its jobs have in the database, or would get there."""
    names = {job.name: known.name for job in graph.values() for known in stored if _is(job, known)}
    taken = {known.name for known in stored}
    for job in graph.values():
        if job.name not in names:
            moved = (known.name for known in stored if _has_moved(job, known))
            numbered = (f"{job.consumer}:{n}:{job.own_name}" for n in count(2))
            free = (n for n in chain([job.own_name, job.full_name], numbered) if n not in taken)
            names[job.name] = next(n for n in chain(moved, free) if n not in names.values())
    renamed = (
        replace(job, name=names[job.name], parents=tuple(names[p] for p in job.parents))
        for job in graph.values()
    )
    return {job.name: job for job in renamed}


class Directory:
    """The jobs of an app, which may have none, and all that the database knows."""

    def __init__(self, graph: Graph, stored: Collection[Definition]) -> None:
        self.own = with_stored_names(graph, stored)
        self.jobs = {job.name: job for job in stored} | self.own

    def find(self, name: str) -> Definition:
        match self._meant_by(name):
            case [job]:
                return job
            case []:
                raise UsageError(
                    f"There is no job {name!r:.80}. There are "
                    f"{', '.join(sorted(map(self.shortest, self.jobs)))}; add the module or file "
                    "that defines yours to FANLINE_APP."
                )
            case several:
                raise UsageError(
                    f"Several consumers have a job {name}. Say "
                    f"{' or '.join(sorted(job.full_name for job in several))}."
                )

    def shortest(self, stored_name: str) -> str:
        """What `find` needs to be told."""
        if (job := self.jobs.get(stored_name)) is None:
            return stored_name
        return job.own_name if self._meant_by(job.own_name) == [job] else job.full_name

    def _meant_by(self, name: str) -> list[Definition]:
        def among(jobs: Iterable[Definition]) -> list[Definition]:
            return [job for job in jobs if name in (job.own_name, job.full_name)]

        return among(self.own.values()) or among(self.jobs.values())


def _is(job: Definition, known: Definition) -> bool:
    return known.full_name == job.full_name


def _has_moved(job: Definition, known: Definition) -> bool:
    return known.own_name == job.own_name and known.consumer in job.absent_from
