"""A job is its consumer and its name. This finds it by what people say, and picks its stored name.

The stored name is the job's own where that is free, and otherwise CONSUMER:NAME. It never changes,
since event ids are made of it.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain, count

from fanline.errors import UsageError
from fanline.jobs.graph import Graph
from fanline.store.jobs import Definition


class Directory:
    """The jobs of an app, which may have none, and all that the database knows, by stored name."""

    def __init__(self, graph: Graph, stored: Collection[Definition]) -> None:
        names = _stored_names(graph, stored)
        self.own: Graph = {
            names[n]: replace(job, name=names[n], parents=tuple(names[p] for p in job.parents))
            for n, job in graph.items()
        }
        self.jobs = {job.name: job for job in stored} | self.own

    def find(self, name: str) -> Definition:
        if not (found := self._meant_by(name)):
            known = ", ".join(sorted(map(self.shortest, self.jobs)))
            raise UsageError(
                f"There is no job {name!r:.80}. There are {known}; add the module or file that "
                "defines yours to FANLINE_APP."
            )
        if len(found) > 1:
            full_names = " or ".join(sorted(job.full_name for job in found))
            raise UsageError(f"Several consumers have a job {name}. Say {full_names}.")
        return found[0]

    def shortest(self, stored_name: str) -> str:
        """What `find` needs to be told."""
        if (job := self.jobs.get(stored_name)) is None:
            return stored_name
        return job.own_name if self._meant_by(job.own_name) == [job] else job.full_name

    def _meant_by(self, name: str) -> list[Definition]:
        found = [job for job in self.jobs.values() if name in (job.own_name, job.full_name)]
        return [job for job in found if job.name in self.own] or found


def _stored_names(graph: Graph, stored: Collection[Definition]) -> dict[str, str]:
    """The name that each job of the graph has in the database, or would get there."""
    known = {job.full_name: job.name for job in stored}
    names = {name: known[job.full_name] for name, job in graph.items() if job.full_name in known}
    taken = {job.name for job in stored}
    for name, job in graph.items():
        moved = (known.get(f"{consumer}:{job.own_name}") for consumer in job.absent_from)
        numbered = (f"{job.consumer}:{n}:{job.own_name}" for n in count(2))
        free = (n for n in chain([job.own_name, job.full_name], numbered) if n not in taken)
        names.setdefault(name, next(n for n in chain(moved, free) if n and n not in names.values()))
    return names
