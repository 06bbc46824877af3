import asyncio
from typing import Annotated

import typer

from fanline.cli.running import load_app, run_process
from fanline.dead_letters.archiver import archive_quietly
from fanline.errors import UsageError
from fanline.lifecycle import in_background
from fanline.processes.environment import load_settings
from fanline.sequels import NOTICE_PREFIX
from fanline.settings import Settings
from fanline.worker.worker import run_worker


def consume(name: Annotated[str, typer.Argument(help="A consumer of FANLINE_APP.")]) -> None:
    consumers = load_app(load_settings(), required=True)
    if name not in consumers:
        raise UsageError(
            f"There is no consumer {name!r}. FANLINE_APP has {', '.join(consumers)}; add the "
            "module or file that defines yours."
        )

    async def work(settings: Settings, stop: asyncio.Event) -> None:
        # `on_dead` runs once its letter is stored, which must not wait for another process.
        has_on_dead = any(each.startswith(NOTICE_PREFIX) for each in consumers[name].handlers)
        async with in_background(*([archive_quietly(settings)] if has_on_dead else [])):
            await run_worker(settings, consumers, name, stop)

    run_process(name, work)
