from typing import Annotated

import typer

from fanline.cli.drawing import span
from fanline.cli.output import AsJson, print_json, print_table, say
from fanline.cli.running import run_on_database
from fanline.maintenance.monitoring import holds
from fanline.maintenance.monitoring.consumers import find_consumer, list_consumers
from fanline.postgres.database import Connection


def keys(
    consumer: Annotated[str | None, typer.Argument(help="By default all.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="For each consumer.")] = 50,
    as_json: AsJson = False,
) -> None:
    async def read(db: Connection) -> list[holds.HeldKey]:
        chosen = [await find_consumer(db, consumer)] if consumer else await list_consumers(db)
        return [key for each in chosen for key in await holds.held_keys(db, each.name, limit=limit)]

    found = run_on_database(lambda _, db: read(db))
    if as_json:
        print_json(found)
    elif found:
        rows = [(k.consumer, k.key, k.events, span(k.seconds), k.blocker, k.why) for k in found]
        print_table(("consumer", "key", "events", "held for", "by the event", "which"), rows)
    else:
        say("No key is held.")
