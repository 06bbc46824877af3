from typing import Annotated

import typer

from fanline.cli.output import AsJson, print_json, progress, say
from fanline.cli.running import run_on_database
from fanline.consumers.timeline.trim import trim_step
from fanline.migrations.runner import require_app
from fanline.postgres.database import Connection
from fanline.producers.app import app as post_service
from fanline.producers.ids import MAX_ID

app = typer.Typer()
After = Annotated[int | None, typer.Option(min=0, max=MAX_ID, help="Begin after this user's id.")]


@app.command()
def trim(after: After = None, as_json: AsJson = False) -> None:
    """Cut stored timelines to their cap. Readers still page through all older posts."""

    async def trim_all(_settings: object, db: Connection) -> tuple[int, int]:
        await require_app(db, post_service)
        position, timelines, removed = after, 0, 0
        with progress("Timelines") as report:
            while True:
                step = await trim_step(db, position)
                timelines, removed = timelines + step.timelines, removed + step.removed
                report(timelines)
                if (position := step.resume_after) is None:
                    return timelines, removed

    timelines, removed = run_on_database(trim_all)
    if as_json:
        print_json({"timelines": timelines, "removed": removed})
    else:
        say(f"Looked at {timelines:,} timelines and removed {removed:,} entries.")
