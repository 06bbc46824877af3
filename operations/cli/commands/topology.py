import typer

from operations.cli.output import AsJson, print_json, say

app = typer.Typer(name="topology", help="The broker's exchanges and queues.", no_args_is_help=True)


@app.command()
def declare(as_json: AsJson = False) -> None:
    """Subscribe the consumers of FANLINE_APP, and declare all that they need."""
    from operations.app import load_consumers
    from operations.cli.running import run
    from operations.environment import load_settings, migrated_database
    from topology.declare import declare_app

    settings = load_settings()
    consumers = load_consumers(settings.app)

    async def apply() -> None:
        async with migrated_database(settings):
            await declare_app(settings, consumers.values())

    run(apply())
    if as_json:
        print_json({"consumers": list(consumers)})
    else:
        say(f"Declared {', '.join(consumers)}.")
