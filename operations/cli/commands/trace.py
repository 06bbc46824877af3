from datetime import UTC

import typer

from operations.cli.output import AsJson, print_json, print_table, say

app = typer.Typer()


@app.command()
def trace(event_id: str, as_json: AsJson = False) -> None:
    """Tell one event's story in every consumer."""
    from fanline.text import one_line
    from operations import accounting
    from operations.cli.running import run
    from operations.environment import load_settings, migrated_database

    async def read() -> accounting.Trace:
        async with migrated_database(load_settings()) as db:
            return await accounting.trace(db, event_id)

    story = run(read())
    if as_json:
        print_json(story)
        return
    say(one_line(f"{story.event_id} {story.event_type or ''}", 400), "bold")
    say("")
    if story.consumers:
        standings = [(each.consumer or "all", each.state, each.detail) for each in story.consumers]
        print_table(("consumer", "state", "detail"), standings)
    else:
        say("No consumer was subscribed to it.")
    say("")
    steps = [
        (
            f"{step.at.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3] + "Z",
            step.consumer or "all",
            step.what,
            step.detail,
        )
        for step in story.steps
    ]
    print_table(("time", "consumer", "step", "detail"), steps)
