from typing import Annotated

import typer

from fanline.cli.output import AsJson, print_json, progress, say
from fanline.producers.ids import MAX_ID

app = typer.Typer(name="timelines", help="Look after the stored timelines.", no_args_is_help=True)


@app.command()
def trim(
    after: Annotated[
        int | None, typer.Option(min=0, max=MAX_ID, help="Begin after this user's id.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Cut stored timelines to their cap. Readers still page through all older posts."""
    from fanline.cli.running import run
    from fanline.consumers.timeline.trim import trim_step
    from fanline.processes.environment import load_settings, migrated_database

    async def trim_all(position: int | None) -> tuple[int, int]:
        timelines = removed = 0
        async with migrated_database(load_settings()) as db:
            with progress("Timelines") as report:
                while True:
                    step = await trim_step(db, position)
                    timelines += step.timelines
                    removed += step.removed
                    report(timelines)
                    if (position := step.resume_after) is None:
                        return timelines, removed

    timelines, removed = run(trim_all(after))
    if as_json:
        print_json({"timelines": timelines, "removed": removed})
    else:
        say(f"Looked at {timelines:,} timelines and removed {removed:,} entries.")
