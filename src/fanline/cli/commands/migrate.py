from typing import Annotated

import typer

from fanline.cli.output import AsJson, note, print_json, say
from fanline.cli.running import run
from fanline.embedded import Embedded
from fanline.migrations import runner
from fanline.postgres import database
from fanline.processes.environment import load_settings
from fanline.settings import AppSetting, Settings


def migrate(
    sql: Annotated[
        bool, typer.Option("--sql", help="Only print the SQL, for psql. It needs no server.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    if sql:
        script = runner.script(AppSetting.load().app)  # As bytes it is UTF-8, whatever the locale.
        return print_json({"sql": script}) if as_json else typer.echo(script.encode(), nl=False)
    given = Settings.load()
    if not given.database_url and not Embedded(given.home).exists:
        Embedded(given.home).start(report=note)

    async def apply() -> list[str]:
        async with database.connection(load_settings()) as db:
            return await runner.migrate(db, given.app)

    applied = run(apply())
    if as_json:
        return print_json({"applied": applied})
    return say("\n".join(f"Applied {name}" for name in applied) or "The schema is up to date.")
