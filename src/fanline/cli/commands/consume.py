from typing import Annotated

import typer

from fanline.cli.running import load_app, run_process
from fanline.errors import UsageError
from fanline.processes.environment import load_settings
from fanline.worker.worker import run_worker


def consume(name: Annotated[str, typer.Argument(help="A consumer of FANLINE_APP.")]) -> None:
    consumers = load_app(load_settings(), required=True)
    if name not in consumers:
        raise UsageError(
            f"There is no consumer {name!r}. FANLINE_APP has {', '.join(consumers)}; add the "
            "module or file that defines yours."
        )
    run_process(name, lambda settings, stop: run_worker(settings, consumers, name, stop))
