from fanline.maintenance.monitoring.watching import Watcher
from tests.services.estate import TAKES_ORDERS
from tests.support.feeds import api_client
from tests.support.observing import value_of
from tests.support.waiting import eventually

READS = f"""
{TAKES_ORDERS}
app.transactional("order.paid", source="shpo")(note)
app.transactional("stock.low", source=Exchange("warehouse"))(note)
"""


async def about_others(service):
    found = (await Watcher(service.pipeline.settings).verdict()).concerns
    return {(c.kind, c.subject) for c in found if c.subject and not c.consumer}


async def test_what_is_wrong_between_services_is_a_concern_on_the_side_that_can_see_it(service):
    shop, billing = await service("shop"), await service("billing", READS)
    shop.pipeline.extra_environment["FANLINE_EXPORTS"] = "order.paid"
    await shop.start()
    await billing.start()
    await shop.until_subscribed()

    async def after_a_while():
        await billing.rows("UPDATE fanline.sources SET since = now() - interval '1 minute'")
        return await about_others(billing)

    missing = ("source_failing", "exchange warehouse")
    await eventually(after_a_while, {("source_silent", "shpo"), ("type_refused", "shop"), missing})
    shown = (await billing.cli("status")).out
    assert "There is no exchange warehouse" in shown and "shpo has never answered" in shown
    assert "service shop is connected, 0 received · not seen yet: order.paid" in shown
    assert await about_others(shop) == set()

    await billing.relay.terminate()
    await shop.emit("order.paid", 1)
    await shop.pipeline.until("SELECT events_out FROM fanline.subscribers", 1)
    await shop.relay.terminate()
    await shop.rows("""
        UPDATE fanline.parcels SET oldest = oldest - interval '1 hour';
        UPDATE fanline.subscribers SET heard_at = now()
    """)
    assert await about_others(shop) == {("subscriber_behind", "billing")}
    await shop.rows("UPDATE fanline.subscribers SET heard_at = now() - interval '1 minute'")
    assert await about_others(shop) == set()
    assert "nothing can be heard" in (await shop.cli("services", "list")).out
    shop.start_relay()
    await eventually(lambda: about_others(shop), {("subscriber_silent", "billing")})
    status = (await shop.cli("status", "--json")).json
    [silent] = [each for each in status["concerns"] if each["subject"] == "billing"]
    assert "`fanline services remove billing`" in silent["remedy"]
    assert [each["waiting"] for each in status["subscribers"]] == [1]
    async with api_client(shop.pipeline.settings) as api:
        metrics = (await api.get("/metrics")).text
    assert value_of(metrics, "fanline_subscriber_up", subscriber="billing") == 0
    assert value_of(metrics, "fanline_concern", kind="subscriber_silent") == 1
    await shop.cli("services", "remove", "billing", "--yes")
    assert await about_others(shop) == set()
