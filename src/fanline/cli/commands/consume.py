from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def consume(name: Annotated[str, typer.Argument(help="A consumer of FANLINE_APP.")]) -> None:
    """Run one worker of a consumer. Any number may run."""
    from fanline.app import load_consumers
    from fanline.cli.running import run_process
    from fanline.errors import UsageError
    from fanline.settings import Settings
    from fanline.worker.worker import run_worker

    # Before the event loop starts: a user's module may run one of its own as it loads.
    consumers = load_consumers(Settings.load().app)
    if name not in consumers:
        raise UsageError(
            f"There is no consumer {name!r}. FANLINE_APP has {', '.join(consumers)}; add the "
            "module or file that defines yours."
        )
    run_process(name, lambda settings, stop: run_worker(settings, consumers, name, stop))
