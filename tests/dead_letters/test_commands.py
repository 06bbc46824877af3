import base64
import json
import socket

from tests.dead_letters.archive import envelope
from tests.maintenance.events.conftest import admin  # noqa: F401

APP = """
    from fanline import Consumer
    shop = Consumer("shop")

    @shop.transactional("order.paid")
    async def pay(events, db):
        for event in events:
            if event.data["unit"] != "EUR":
                raise ValueError(f"attempt {event.attempt} \\x1b[2J" + "é" * 1_000_000)
"""


async def test_from_a_workers_failure_to_a_mended_replay(pipeline):
    pipeline.write_app(APP)
    await pipeline.run("shop")
    junk = b"\x00\xff\x1b[2J"
    await pipeline.publish(junk, envelope("a", {"unit": "eur"}), exchange="shop.lanes")
    await pipeline.until("SELECT count FROM fanline.outcome_counts WHERE outcome = 'dead'", 2)

    bad, poison = (await pipeline.cli("dlq", "list", "--json")).json
    assert (bad["event_id"], bad["consumer"], bad["attempts"]) == ("a", "shop", 4)
    assert (poison["reason"], poison["state"]) == ("malformed", "open")
    shown = (await pipeline.cli("dlq", "show", "a", poison["id"])).out
    for part in (
        "ValueError: attempt 4 \\x1b[2Jéé",
        "é… [cut]",
        "attempt 1",
        "in pay",
        "\\x00\\xff",
    ):
        assert part in shown
    assert "\x1b" not in shown
    in_json = (await pipeline.cli("dlq", "show", poison["id"], "--json")).json
    assert base64.b64decode(in_json["body_base64"]) == junk

    await pipeline.cli("dlq", "edit", bad["id"], VISUAL="sed -i s/eur/EUR/")
    replayed = await pipeline.cli("dlq", "replay", "--all")
    assert replayed.out == "Replayed 1 letter: 1 done, 0 died again, 0 waiting.\n"
    assert f"Skipped 1 letter ({poison['id']})" in replayed.err


async def test_commands_go_on_without_the_broker_and_ask_before_destroying(pipeline, archive):
    await archive.arrive("a", "b")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        pipeline.configure(amqp_url=f"amqp://127.0.0.1:{deaf.getsockname()[1]}")

        refused = await pipeline.cli("dlq", "discard", "--all", code=2)
        assert "Cannot reach RabbitMQ" in refused.err and "--yes" in refused.err
        assert (await pipeline.cli("dlq", "discard", "a", "-y", "--json")).json["discarded"] == 1
        assert "--all" in (await pipeline.cli("dlq", "replay", code=2)).err
        assert json.loads((await pipeline.cli("dlq", "export")).out)["event_id"] == "b"


async def test_a_replay_that_achieves_nothing_says_so(pipeline, admin):  # noqa: F811
    pipeline.write_app(APP)
    await pipeline.run("shop")
    await pipeline.publish(b"junk", envelope("a", {"unit": "eur"}), exchange="shop.lanes")
    await pipeline.until("SELECT count FROM fanline.outcome_counts WHERE outcome = 'dead'", 2)

    for reason, verdict, summary, code in (
        ("malformed", "nothing", "Nothing was replayed: 1 of 1 skipped.", 0),
        ("exhausted", "failed", "Replayed 1 letter, and it died again.", 1),
    ):
        printed = await pipeline.cli("dlq", "replay", "--reason", reason, code=code)
        assert printed.out == f"{summary}\n"
        answer = (await admin.post("/retry/dead-letters/retry", params={"reason": reason})).json()
        assert (answer["verdict"], answer["summary"]) == (verdict, summary)
