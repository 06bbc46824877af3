import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from fanline.cli.drawing import Picture, headline, tables
from fanline.cli.output import AsJson, print_json, print_unwrapped, stdout
from fanline.cli.running import run
from fanline.errors import FanlineError
from fanline.maintenance.monitoring.watching import Verdict, Watcher
from fanline.processes.environment import load_settings

Watch = Annotated[bool, typer.Option("--watch", "-w", help="Draw the pipeline live, with rates.")]
_WATCH_SECONDS = 1
_PATIENCE_SECONDS = 4
_RUNBOOK = "The runbook is in fanline's own manual, and in the console beside each concern.\n"


def status(watch: Watch = False, as_json: AsJson = False) -> None:
    watcher = Watcher(load_settings())
    if watch:
        with suppress(KeyboardInterrupt):
            run(_watch(watcher, as_json))
        return
    now = run(watcher.verdict())
    if as_json:
        print_json(now.as_json())
    else:
        figures = [tables(now.status, now.concerns)] if now.status else []
        print_unwrapped(Group(_headline(now), *figures))
    if error := now.reading.database_error or now.reading.reading_error or now.reading.broker_error:
        raise FanlineError(error)


def _headline(now: Verdict) -> RenderableType:
    return Group(headline(now), Text(_RUNBOOK, "dim")) if now.concerns else headline(now)


async def _watch(watcher: Watcher, as_json: bool) -> None:
    picture = Picture()

    async def verdicts() -> AsyncIterator[Verdict]:
        while True:
            yield await watcher.verdict(_PATIENCE_SECONDS)
            await asyncio.sleep(_WATCH_SECONDS)

    def drawn(now: Verdict) -> RenderableType:
        figures = [picture.draw(now.status, now.concerns)] if now.status else []
        return Group(_headline(now), *figures)

    if stdout.is_terminal and not as_json:
        with Live(console=stdout, screen=True, auto_refresh=False) as live:
            async for now in verdicts():
                live.update(drawn(now), refresh=True)
    async for now in verdicts():
        if as_json:
            print_json(now.as_json())
        else:
            stdout.print(drawn(now), "")
        sys.stdout.flush()
