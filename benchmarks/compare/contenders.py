"""Everybody who takes part."""

from dataclasses import replace
from typing import get_args

from benchmarks.compare.contender import Commands, Contender, Job
from benchmarks.compare.peers import PEERS

LIBRARIES = ("celery", "dramatiq", "faststream")
ON_POSTGRES = ("pgqueuer", "dbos")
BYSTANDERS = tuple(f"bystander{n}" for n in range(1, 10))


def _workers(job: Job) -> tuple[str, ...]:
    """One for each consumer of the pipeline. A lone consumer has one for each of two cores."""
    if job == "limited":  # Four, to show that they share one rate.
        return (job,) * 4
    if job in ("end_to_end", "bystanders"):
        return ("light", "light", *(BYSTANDERS if job == "bystanders" else ()))
    return ("timeline", "push", "analytics") if job == "pipeline" else (job, job)


def _fanline(job: Job) -> Commands:
    cli = ("-m", "fanline")
    environment = {"FANLINE_METRICS_PORT": "0"}
    if job == "http":
        return Commands(None, [(*cli, "serve", "--port", "{port}")], environment=environment)
    if job != "pipeline":
        app = "light" if job == "end_to_end" else job
        environment["FANLINE_APP"] = f"benchmarks.compare.apps.{app}"
    workers = [(*cli, "consume", name) for name in _workers(job)]
    commands = Commands((*cli, "relay"), workers, (*cli, "topology", "declare"), environment)
    if job == "between":
        environment["FANLINE_NAMESPACE"] = "billing"
        return replace(commands, at_source={"FANLINE_NAMESPACE": "shop"})
    return commands


def _ceiling(job: Job) -> Commands:
    run = ("-m", "benchmarks.compare.ceiling")
    return Commands((*run, "relay"), [(*run, name) for name in _workers(job)])


def _fastapi(_: Job) -> Commands:
    app = "benchmarks.compare.plain_route:app"
    return Commands(None, [("-m", "uvicorn", app, "--port", "{port}", "--no-access-log")])


CONTENDERS = {
    each.name: each
    for each in (
        Contender("fanline", _fanline, load="large", jobs=get_args(Job)),
        *PEERS,
        Contender("ceiling", _ceiling, load="large", jobs=("pipeline", "end_to_end", "light")),
        Contender("fastapi", _fastapi, jobs=("http",)),
    )
}
