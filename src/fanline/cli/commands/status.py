import sys
from contextlib import suppress
from typing import Annotated

import typer
from rich.live import Live
from rich.text import Text

from fanline.cli.drawing import Picture, tables
from fanline.cli.output import AsJson, complain, print_json, print_unwrapped, stdout
from fanline.cli.running import run_on_database
from fanline.errors import ServerAway
from fanline.maintenance.monitoring import read_status, watch_status
from fanline.settings import Settings

Watch = Annotated[bool, typer.Option("--watch", "-w", help="Draw the pipeline live, with rates.")]


def status(watch: Watch = False, as_json: AsJson = False) -> None:
    if watch:
        with suppress(KeyboardInterrupt):
            run_on_database(lambda settings, _: _watch(settings, as_json))
        return
    now = run_on_database(read_status)
    if as_json:
        print_json(now)
    else:
        print_unwrapped(tables(now))
    if now.broker_error:
        raise ServerAway(now.broker_error)


async def _watch(settings: Settings, as_json: bool) -> None:
    picture = Picture()
    if stdout.is_terminal and not as_json:
        with Live(console=stdout, screen=True, auto_refresh=False) as live:
            async for now in watch_status(settings):
                shown = Text(str(now), "red") if isinstance(now, ServerAway) else picture.draw(now)
                live.update(shown, refresh=True)
        return
    async for now in watch_status(settings):
        if isinstance(now, ServerAway):
            complain(str(now))
        elif as_json:
            print_json(now)
        else:
            stdout.print(picture.draw(now), "")
        sys.stdout.flush()
