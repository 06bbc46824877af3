import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from fanline.app import app_entries, load_consumers
from fanline.cli.commands.serve import Host, Port
from fanline.cli.output import note, say
from fanline.cli.running import load_app, run, run_process
from fanline.embedded import Embedded
from fanline.migrations.runner import migrate
from fanline.postgres import database
from fanline.processes.environment import load_settings
from fanline.processes.up import check_settings, supervise
from fanline.settings import Settings
from fanline.topology.declare import declare_app
from fanline.web.server import listen, url_of

Reload = Annotated[bool, typer.Option("--reload", help="Restart the workers when code is saved.")]


def up(port: Port = 8000, host: Host = "127.0.0.1", reload: Reload = False) -> None:
    # All that can be wrong is tried before a server starts, which takes seconds.
    given = Settings.load()
    check_settings()
    load_consumers(given.app)
    with listen(given, host, port) as listener:  # For 0 it picks one, which restarts then keep.
        port = listener.getsockname()[1]

    def greet(names: list[str]) -> None:
        url, embedded = url_of(host, port), f"embedded, in {Embedded(given.home).home}"
        where = "those of the URL settings" if given.database_url else embedded
        say("fanline is up. Ctrl-C stops it.", "bold green")
        say(f"  API        {url}\n  API docs   {url}/docs\n  Console    {url}/console")
        say(f"  Consumers  {', '.join(names)}\n  Servers    {where}")

    goodbye = partial(note, "Finishing what is in hand. Ctrl-C stops at once.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until `run_process` takes over.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with servers(given) as settings:
        run(_migrate(settings))
        consumers = load_app(settings, required=True)
        # A restart must not undo an operator's `fanline consumers retire`.
        run(declare_app(settings, consumers.values(), revive=False))
        serve = partial(supervise, consumers, address=(host, port), on_ready=greet, on_stop=goodbye)
        run_process("up", partial(serve, reloading=run(app_entries(settings)) if reload else ()))


@contextmanager
def servers(given: Settings) -> Iterator[Settings]:
    """The user's own, or the embedded ones. Those that had to be started are stopped after."""
    embedded, down = Embedded(given.home), []
    try:
        if not given.database_url:
            down = [name for name, server in embedded.status().items() if not server.running]
            embedded.start(report=note)
        yield load_settings()
    finally:
        if down and embedded.exists:
            embedded.stop(*down, until_reaped=True)


async def _migrate(settings: Settings) -> None:
    async with database.connection(settings) as db:
        await migrate(db, settings.app)
