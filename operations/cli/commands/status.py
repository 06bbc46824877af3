import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from fanline.errors import ServerAway
from operations.cli.output import AsJson, complain, print_json, stdout

if TYPE_CHECKING:
    from fanline.settings import Settings

app = typer.Typer()


@app.command()
def status(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Draw the pipeline live, with rates.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the outbox, every queue, the workers, the breakers and the dead letters."""
    from operations.cli.running import run
    from operations.environment import load_settings, migrated_database
    from operations.monitoring import Status, read_status
    from operations.monitoring.drawing import tables

    settings = load_settings()
    if watch:
        with suppress(KeyboardInterrupt):
            run(_watch(settings, as_json))
        return

    async def read() -> Status:
        async with migrated_database(settings) as db:
            return await read_status(settings, db)

    now = run(read())
    if as_json:
        print_json(now)
    else:
        if not stdout.is_terminal:
            stdout.width = 10_000
        stdout.print(tables(now))
    if now.broker_error:
        raise ServerAway(now.broker_error)


async def _watch(settings: "Settings", as_json: bool) -> None:
    from rich.live import Live
    from rich.text import Text

    from operations.environment import migrated_database
    from operations.monitoring import watch_status
    from operations.monitoring.drawing import Picture

    async with migrated_database(settings):
        pass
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
