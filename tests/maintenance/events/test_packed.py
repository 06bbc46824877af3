"""An erased event that waits in a pack is dropped, and the others in that pack are not."""

import pytest

from fanline.maintenance.accounting import audit
from tests.maintenance.events.test_erasing import ADA, traces_in_dump

APP = """
from fanline import Consumer

books, mail = Consumer("books"), Consumer("mail")

def ran(name, event):
    with open("calls", "a") as calls:
        print(name, event.data["email"], file=calls)

@books.transactional("user.joined")
async def book(events, db):
    for event in events:
        ran("books", event)

@mail.external("user.joined")
async def welcome(event):
    ran("mail", event)
"""


@pytest.mark.embedded
async def test_an_erased_member_of_a_pack_never_runs(pipeline):
    pipeline.write_app(APP)
    await pipeline.declare()
    others = [f"user{n}@example.com" for n in range(80)]
    emails = [*others[:41], ADA, *others[41:]]
    await pipeline.emit("user.joined", *({"email": email} for email in emails))
    await pipeline.relay_once()
    for name in ("books", "mail"):
        assert 0 < (await pipeline.queue(f"{name}.worker")).message_count < len(others)

    await pipeline.cli("events", "erase", "--where", f"email={ADA}", "--yes")
    await pipeline.run("books", "mail")
    await pipeline.until("SELECT count(*) FROM fanline.inbox WHERE NOT discarded", 2 * len(others))

    calls = (pipeline.directory / "calls").read_text().splitlines()
    assert sorted(calls) == sorted(f"{name} {to}" for name in ("books", "mail") for to in others)
    assert traces_in_dump(pipeline, ADA) == set()
    for account in await audit(pipeline.settings):
        assert (account.done, account.discarded, account.unaccounted) == (len(others), 1, 0)
