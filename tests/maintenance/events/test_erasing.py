import json

import pytest

from fanline import dead_letters, emit_async
from fanline.maintenance.accounting import audit, trace
from tests.compatibility.test_roles import run_program
from tests.maintenance.events.retry_queue import end_wait
from tests.support.waiting import eventually

ADA = "ada@example.com"
APP = """
from dataclasses import dataclass
from fanline import Consumer, Event, Permanent, Retry, Unavailable

mail, late = Consumer("mail", ordered=True), Consumer("late", ordered=True)

def ran(name, event):
    with open("calls", "a") as calls:
        print(name, event.event_id, file=calls)

@mail.external("user.joined", retry=Retry.after("1h"))
async def welcome(event):
    ran("mail", event)
    if how := event.data.get("fail"):
        raise {"dead": Permanent, "retry": ValueError}[how](f"no mailbox {event.data['email']}")

@mail.external("user.paid", rate="100/s", per=lambda event: event.data["email"])
async def receipt(event):
    ran("mail", event)
    raise Unavailable(f"too many for {event.data['email']}", retry_after="1h")

@mail.external("user.left")
async def farewell(event):
    ran("mail", event)
    raise ConnectionRefusedError(f"while writing to {event.data['name']}")

@mail.on_dead("user.joined")
async def tell(event, error, db): ...

@mail.cron("0 3 1 1 *")
async def report(run, db):
    run.checkpoint = {"bounced": ["ada@example.com", "bob@example.com"]}

@dataclass
class Joined:
    email: str
    age: int

@late.transactional("user.joined")
async def count(events: list[Event[Joined]], db):
    for event in events:
        ran("late", event)
"""


def traces_in_dump(pipeline, *values):
    dump = run_program("pg_dump", "--data-only", pipeline.settings.database_url).stdout
    table, found = None, set()
    for line in dump.splitlines():
        table = line.split()[1] if line.startswith("COPY ") else table
        if any(value in line or value.encode().hex() in line for value in values):
            found.add(table.removeprefix("fanline."))
    return found


@pytest.mark.embedded
async def test_an_erased_value_is_nowhere_and_never_comes_back(pipeline, admin, db):
    option = "--where", f"email={ADA}"
    pipeline.write_app(APP)
    await pipeline.run("mail")
    ada, key, theirs = {"email": ADA, "name": "Lovelace"}, f"user:{ADA}", {"headers": {"to": ADA}}
    [done, dead, held] = await pipeline.emit(
        "user.joined",
        ada | {"big": "x" * 1_100_000},
        ada | {"fail": "dead"},
        ada,
        key=key,
        **theirs,
    )
    bob = {"email": "bob@example.com", "age": 40}
    [discarded] = await pipeline.emit("user.joined", ada | {"fail": "dead"})
    [_, behind] = await pipeline.emit("user.joined", ada | {"fail": "dead"}, bob, key="family")
    await pipeline.emit("user.paid", ada)
    await pipeline.emit("user.left", ada)
    async with db.transaction():
        await emit_async(db, "user.joined", ada, delay="1d", timer=f"remind:{ADA}", key=key)
    await pipeline.publish(
        [[], {"email": ADA}], f"email={ADA}".encode(), exchange="", key="posts.dlq"
    )
    await pipeline.cli("jobs", "run", "report")
    await db.execute(
        "INSERT INTO fanline.orphans (queue, headers, body) VALUES ('q', '{}', %s)",
        [json.dumps({"data": ada}).encode()],
    )
    await db.execute(
        "INSERT INTO fanline.task_results (id, request, enqueued_at) VALUES (%s, %s, now())",
        [done, json.dumps(ada)],
    )
    await pipeline.cli("limits", "set", "mail", "user.paid", "--per", ADA, "--rate", "1/s")

    async def letters():
        await dead_letters.catch_up(pipeline.settings, db)
        return await dead_letters.count(db, dead_letters.Selection())

    await eventually(letters, 5)
    await pipeline.cli("dlq", "discard", discarded, "--error", ADA, "--note", "Lovelace", "--yes")
    await pipeline.until("SELECT count(*) FROM fanline.inbox WHERE event_type ~ 'fanline.'", 4)
    await pipeline.until("SELECT count(*) FROM fanline.breakers WHERE state::text ~ 'Lovelace'", 1)
    [retrying] = await pipeline.emit("user.joined", ada | {"fail": "retry"})
    await pipeline.until("SELECT count(*) FROM fanline.expected WHERE event_id = %s", 1, [retrying])
    before = traces_in_dump(pipeline, ADA, "Lovelace")
    assert before >= {
        *("outbox", "event_log", "attempts", "held", "gates", "timers", "keys", "dead_letters"),
        *("dead_letter_actions", "job_runs", "orphans", "task_results", "breakers"),
    }

    assert "Say which" in (await pipeline.cli("events", "erase", "--yes", code=2)).err
    assert "pass --yes" in (await pipeline.cli("events", "erase", *option, code=2)).err
    missed = (await pipeline.cli("events", "erase", "--where", f"no={ADA}", "--dry-run")).out
    assert "Would erase 0 events, " in missed and "No event matches. A nested field" in missed
    assert " 1 mentions" not in missed
    wanted = {"where": [option[1]]}
    shown = (await admin.post("/retry/events/erase", json=wanted | {"dry_run": True})).json()
    assert (shown["events"], shown["notices"], shown["other_messages"]) == (9, 3, 3)
    assert (
        await admin.post("/retry/events/erase", json=wanted | {"shown": "x"})
    ).status_code == 409
    for wrong in ({"params": wanted}, {"params": {"dry_run": True}, "json": wanted}):
        assert (await admin.post("/retry/events/erase", **wrong)).status_code == 422
    assert traces_in_dump(pipeline, ADA, "Lovelace") == before

    printed = (await pipeline.cli("events", "erase", *option, "--yes")).out
    assert "Erased 9 events" in printed and "Backups" in printed
    assert traces_in_dump(pipeline, ADA, "Lovelace") == set()
    (pipeline.directory / "calls").write_text("")

    # Copies are in retry queues and in the dead-letter queue, and all of `late`'s in its lane.
    copy = {"event_id": held, "event_type": "user.joined", "data": ada}
    await pipeline.publish(copy, exchange="", key="posts.dlq")
    await end_wait(pipeline, "mail", 2)
    pipeline.start("consume", "late")
    await pipeline.until("SELECT count(*) FROM fanline.inbox WHERE event_id = %s", 2, [behind])
    await pipeline.cli("rewind", "late", "--since", "1h", "--reprocess", "--yes")

    async def dropped():
        late, mail = await pipeline.counts("late"), await pipeline.counts("mail")
        return (
            late.get("duplicate") == 6 and late.get("done") == 2 and mail.get("duplicate", 0) >= 3
        )

    await eventually(dropped)
    assert await letters() == 0
    assert {line.split()[1] for line in (pipeline.directory / "calls").open()} == {behind}
    assert traces_in_dump(pipeline, ADA, "Lovelace") == set()
    assert {"event_log", "job_runs"} <= traces_in_dump(pipeline, "bob@example.com")
    late, mail = await audit(pipeline.settings, consumers=["late", "mail"])
    assert (late.done, late.discarded, late.waiting, late.unaccounted) == (1, 7, 0, 0)
    assert (mail.discarded, mail.dead, mail.waiting, mail.unaccounted) == (8, 0, 0, 0)
    assert [step.what for step in (await trace(db, dead)).steps] == ["emitted", "erased"]


@pytest.mark.embedded
async def test_a_key_can_be_the_personal_value(pipeline):
    pipeline.write_app(APP)
    await pipeline.run("mail")
    await pipeline.emit("user.paid", {"email": "ada@home.example"}, key=ADA)
    await pipeline.emit("user.joined", {}, {}, key=ADA)
    await pipeline.until("SELECT count(*) FROM fanline.gates WHERE paused_until > now()", 1)
    await pipeline.until("SELECT count(*) FROM fanline.held", 2)
    [other] = await pipeline.emit("user.joined", {}, key=f"{ADA} from sales")
    erased = (await pipeline.cli("events", "erase", "--key", ADA, "--yes", "--json")).json
    assert (erased["events"], erased["keys_kept"]) == (3, 0)
    listed = (await pipeline.cli("events", "list", "--json")).json
    assert [each["event_id"] for each in listed] == [other]
    await pipeline.cli("events", "erase", "--id", other, "--yes")
    assert traces_in_dump(pipeline, ADA, "ada@home") == set()

    # Nothing holds the key.
    [again] = await pipeline.emit("user.joined", {}, key=ADA)
    await pipeline.until("SELECT count(*) FROM fanline.inbox WHERE event_id = %s", 1, [again])
