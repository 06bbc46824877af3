from typing import Annotated

import typer

from fanline.cli.drawing import span
from fanline.cli.output import AsJson, note, precise_time, print_json, print_table, say
from fanline.cli.running import run_on_database
from fanline.errors import UsageError
from fanline.maintenance.accounting import tracing
from fanline.maintenance.monitoring.holds import HeldKey
from fanline.text import one_line


def trace(
    event_id: Annotated[str | None, typer.Argument(help="The event's id.")] = None,
    key: Annotated[str | None, typer.Option(help="Trace this key's events, in order.")] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=tracing.MAX_KEY_EVENTS, help="How many of a key's latest.")
    ] = 50,
    as_json: AsJson = False,
) -> None:
    if event_id is not None and key is None:
        found = run_on_database(lambda _, db: tracing.trace(db, event_id))
        (print_json if as_json else _print_event)(found)
    elif key is not None and event_id is None:
        story = run_on_database(lambda _, db: tracing.trace_key(db, key, limit))
        (print_json if as_json else _print_key)(story)
    else:
        raise UsageError("Give either an event's id or --key. `fanline events list` finds ids.")


def _print_key(story: tracing.KeyTrace) -> None:
    if story.has_earlier:
        note(f"These are its latest {len(story.events):,} events. Raise --limit for earlier ones.")
    _print_held(story.held_keys, None)
    for found in story.events:
        _print_event(found, with_key=False)
        say("")


def _print_event(found: tracing.Trace, *, with_key: bool = True) -> None:
    say(_named(found), "bold")
    if found.key and with_key:
        say(f"Its key is {one_line(found.key, 300)}.")
    if found.erased_at:
        say("Its data has been erased.")
    if cause := found.caused_by:
        say(f"It was caused by {_named(cause)}{_or_others(cause)}.")
    for other in found.namesakes:
        say(f"Another source's event has the same id. To trace it, give {one_line(other, 500)!r}.")
    _print_held(found.held_keys, found.stored_id)
    say("")
    if found.consumers:
        standings = [(each.consumer or "all", each.state, each.detail) for each in found.consumers]
        print_table(("consumer", "state", "detail"), standings)
    else:
        say("No consumer was subscribed to it.")
    say("")
    steps = [(s.at, s.consumer or "all", s.what, s.detail) for s in found.steps]
    for each in found.caused:
        what = "caused" if each.among == 1 else f"caused, as one of {each.among:,}"
        steps += [(each.occurred_at, "all", what, _named(each))] if each.occurred_at else []
    rows = [(precise_time(at), *rest) for at, *rest in sorted(steps, key=lambda step: step[0])]
    print_table(("time", "consumer", "step", "detail"), rows)
    if found.caused_more:
        note(f"It caused more than these {len(found.caused):,} events.")


def _print_held(held_keys: list[HeldKey], own_id: str | None) -> None:
    for held in held_keys:
        blocker = "this event" if held.blocker == own_id else one_line(held.blocker, 140)
        say(
            f"{held.consumer} has held the key for {span(held.seconds)}, with {held.events:,} "
            f"behind {blocker}, which {held.why}.",
            "yellow",
        )


def _named(event: tracing.Trace | tracing.Related) -> str:
    source = event.source and f"from {event.source}"
    return one_line(" ".join(filter(None, [event.event_id, event.event_type, source])), 700)


def _or_others(cause: tracing.Related) -> str:
    return f", or by another of the {cause.among:,} events in its batch" * (cause.among > 1)
