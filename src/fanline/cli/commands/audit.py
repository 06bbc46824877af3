from functools import partial
from typing import Annotated

import typer

from fanline.cli.output import AsJson, print_json, print_table, progress, say
from fanline.cli.running import run_on_database
from fanline.dead_letters import moment
from fanline.errors import FanlineError
from fanline.maintenance import accounting
from fanline.text import one_line


def audit(
    repair: Annotated[bool, typer.Option("--repair", help="Resend what is unaccounted.")] = False,
    consumer: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    since: Annotated[str | None, typer.Option(help="An ISO time, or how long ago: 2h.")] = None,
    until: Annotated[str | None, typer.Option(help="Written like --since.")] = None,
    as_json: AsJson = False,
) -> None:
    start, end = (None if given is None else moment(given) for given in (since, until))
    with progress("Consumers") as report:
        narrowed = partial(accounting.audit, consumers=consumer or (), since=start, until=end)
        accounts = run_on_database(
            lambda settings, _: narrowed(settings, repair=repair, report=report)
        )
    if as_json:
        print_json(accounts)
    else:
        columns = ["consumer", "done", "waiting", "dead", "discarded", "unaccounted"]
        columns += ["resent"] * repair
        print_table(columns, [[getattr(each, name) for name in columns] for each in accounts])
        for each in accounts:
            if not each.checked:
                say(f"{each.consumer}: its waiting events could not be checked")
            if ids := each.unaccounted_ids:
                more = each.unaccounted - len(ids)
                rest = f" and {more:,} more" if more else ""
                say(f"{each.consumer} lost: {' '.join(map(one_line, ids))}{rest}")
    if not repair and (lost := sum(each.unaccounted for each in accounts)):
        remedy = "A running relay resends them, and `fanline audit --repair` does so now."
        raise FanlineError(f"Unaccounted events: {lost:,}. {remedy}")
