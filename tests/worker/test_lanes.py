from fanline.event import Envelope
from fanline.retry_state import FIRST_DELIVERY
from fanline.worker.batching import Waiting, gathering_seconds
from fanline.worker.delivery import Delivery
from fanline.worker.lane import Lane
from fanline.worker.spool import Spool
from tests.support.waiting import eventually


def test_the_lanes_are_served_four_to_one_whatever_the_batch_size():
    for batch_size in (1, 7, 100):
        waiting = Waiting(Spool())
        for vip in (True, False):
            lane = Lane(None, "", vip, 1000, give_up=None)
            for tag in range(1000):
                envelope = Envelope(str(tag), "t")
                waiting.put(Delivery(lane, tag, b"", None, FIRST_DELIVERY, False, envelope, "", 0))
        served = [d.lane.vip for _ in range(700 // batch_size) for d in waiting.take(batch_size)]
        assert (served.count(True), served.count(False)) == (560, 140)


async def test_a_vip_event_overtakes_the_backlog(shop, pipeline):
    await shop.declare("batch_size=10", only="order.paid")
    await shop.queue_up("order.paid", *[{"do": "await asyncio.sleep(0.05)"}] * 3000)
    pipeline.start("consume", "shop")
    await eventually(shop.effects)

    (vip,) = await shop.queue_up("order.paid", {}, vip=True)
    await eventually(lambda: shop.calls(vip))
    assert await pipeline.depth("shop.worker") > 2000


async def test_events_behind_a_slow_one_are_acknowledged_while_it_runs(shop, pipeline):
    await shop.declare()
    await shop.queue_up("order.shipped", {"do": "await asyncio.sleep(999)"})
    quick = await shop.queue_up("order.shipped", *[{}] * 20)
    worker = pipeline.start("consume", "shop")
    await shop.has_effects(quick)
    await pipeline.until("SELECT in_flight FROM fanline.workers", 1)
    worker.kill()
    await eventually(lambda: pipeline.depth("shop.worker"), 1)


def test_only_a_stream_or_a_consumer_that_can_wait_gathers_its_batches():
    rests = [[gathering_seconds(each, n) for n in (1, 9, 20, 2000)] for each in ("high", "low")]
    assert rests == [[0, 0, 0.01, 0.1], [0.1, 0.1, 0.11, 0.2]]
