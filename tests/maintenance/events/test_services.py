import pytest

from fanline.errors import FanlineError
from fanline.maintenance import events
from fanline.postgres import database
from tests.maintenance.events.test_erasing import ADA, traces_in_dump
from tests.services.conftest import service  # noqa: F401
from tests.services.estate import TAKES_ORDERS


@pytest.mark.embedded
async def test_events_are_traced_and_erased_on_both_sides_of_a_service(service):  # noqa: F811
    shop, billing = await service("shop"), await service("billing", TAKES_ORDERS)
    await shop.start()
    await billing.start("app")
    await shop.until_subscribed()
    [sent] = await shop.emit("order.paid", {"email": ADA}, key=ADA)
    await billing.seen(1)
    await shop.until_confirmed()
    traced = (await shop.cli("trace", sent, "--json")).json
    assert [(s["consumer"], s["state"]) for s in traced["consumers"]] == [
        ("service billing", "stored")
    ]
    assert [step["what"] for step in traced["steps"]] == ["emitted", "published", "sent"]

    # The subscriber finds it by the names that the source gave it.
    [found] = (await billing.cli("events", "list", "--key", ADA, "--json")).json
    [there] = (await billing.cli("trace", "--key", ADA, "--json")).json["events"]
    for each in (found, there):
        assert (each["event_id"], each["key"], each["source"]) == (sent, ADA, "shop")

    await billing.relay.terminate()
    await shop.relay.terminate()
    await shop.emit("order.paid", {"email": ADA}, key=ADA)
    await shop.pipeline.relay_once()
    [waiting] = (await shop.cli("failing", "list", "--json")).json["subscribers"]
    assert (waiting["name"], waiting["waiting"]) == ("billing", 1)
    asked = (await shop.cli("events", "erase", "--key", ADA, code=2)).err
    assert "Erase 2 events" in asked and "The service billing has received 1 of them" in asked

    def interrupt(done, total):
        raise FanlineError("Interrupted.")

    settings, search = shop.pipeline.settings, events.Search(key=ADA)
    async with database.connection(settings) as db:
        plan = await events.plan_erasure(settings, db, search, lambda *_: None)
        with pytest.raises(FanlineError, match="Interrupted"):
            await events.erase(db, plan, actor="me", report=interrupt)
    erased = (await shop.cli("events", "erase", "--key", ADA, "--yes")).out
    assert "Erased 0 events, 2 events of an unfinished erasure" in erased
    assert "The service billing has received 1 of them" in erased
    assert traces_in_dump(shop.pipeline, ADA) == set()

    assert "1 came from shop" in (await billing.cli("events", "erase", "--key", ADA, "--yes")).out
    assert traces_in_dump(billing.pipeline, ADA) == {"public.seen"}


@pytest.mark.embedded
async def test_a_source_that_still_has_an_erased_event_does_not_bring_it_back(service):  # noqa: F811
    shop, billing = await service("shop"), await service("billing", TAKES_ORDERS)
    await shop.start()
    await billing.start("app")
    await shop.until_subscribed()
    await shop.emit("order.paid", {"email": ADA}, {"email": "other@example.com"})
    await billing.seen(2)
    await billing.rows("TRUNCATE seen")
    await billing.cli("events", "erase", "--where", f"email={ADA}", "--yes")

    late = 'late = Consumer("late")\nlate.transactional("order.paid", source="shop")(note)'
    billing.write(f"{TAKES_ORDERS}\n{late}")
    await billing.pipeline.declare()
    billing.pipeline.start("consume", "late")
    await billing.cli("rewind", "late", "--since", "1h")
    assert await billing.seen(1, "data") == [{"email": "other@example.com"}]
    assert traces_in_dump(billing.pipeline, ADA) == set()
