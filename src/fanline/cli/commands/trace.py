from fanline.cli.drawing import span
from fanline.cli.output import AsJson, precise_time, print_json, print_table, say
from fanline.cli.running import run_on_database
from fanline.maintenance import accounting
from fanline.text import one_line


def trace(event_id: str, as_json: AsJson = False) -> None:
    found = run_on_database(lambda _, db: accounting.trace(db, event_id))
    if as_json:
        print_json(found)
        return
    say(one_line(f"{found.event_id} {found.event_type or ''}", 400), "bold")
    if found.key:
        say(f"Its key is {one_line(found.key, 300)}.")
    for held in found.held_keys:
        blocker = "this event" if held.blocker == found.event_id else one_line(held.blocker, 140)
        say(
            f"{held.consumer} has held the key for {span(held.seconds)}, with {held.events:,} "
            f"behind {blocker}, which {held.why}.",
            "yellow",
        )
    say("")
    if found.consumers:
        standings = [(each.consumer or "all", each.state, each.detail) for each in found.consumers]
        print_table(("consumer", "state", "detail"), standings)
    else:
        say("No consumer was subscribed to it.")
    say("")
    steps = [(precise_time(s.at), s.consumer or "all", s.what, s.detail) for s in found.steps]
    print_table(("time", "consumer", "step", "detail"), steps)
