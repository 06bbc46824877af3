import typer

from fanline.cli.commands.serve import Host, Port
from fanline.cli.output import note, say

app = typer.Typer()


@app.command()
def up(port: Port = 8000, host: Host = "127.0.0.1") -> None:
    """Migrate, declare, and run every process, restarting any that dies."""
    import signal
    from functools import partial

    from fanline.cli.running import run, run_process
    from fanline.embedded import Embedded
    from fanline.processes import up
    from fanline.processes.autoscaler import Scaling
    from fanline.settings import Settings
    from fanline.web.server import url_of

    # All that can be wrong is tried before a server starts, which takes seconds.
    given = Settings.load()
    tuning, consumers = up.load_app(given)
    port = up.free_port(given, host, port)

    def greet(scalings: list[Scaling]) -> None:
        url = url_of(host, port)
        names = (each.consumer + ("" if each.workers else " (retired)") for each in scalings)
        embedded = f"embedded, in {Embedded(given.home).home}"
        where = "those of the URL settings" if given.database_url else embedded
        say("fanline is up. Ctrl-C stops it.", "bold green")
        say(f"  API        {url}\n  API docs   {url}/docs\n  Console    {url}/console")
        say(f"  Consumers  {', '.join(names)}\n  Servers    {where}")

    supervise = partial(
        up.supervise,
        tuning=tuning,
        consumers=consumers,
        beside=up.services(host, port),
        address=(host, port),
        on_ready=greet,
        on_stop=lambda: note("Finishing what is in hand. Ctrl-C stops at once."),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Until `run_process` takes over.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        with up.servers(given, note) as settings:
            run(up.prepare(settings, consumers))
            run_process("up", supervise)
    except up.RefusedToStart as refusal:
        raise typer.Exit(refusal.exit_code) from refusal
