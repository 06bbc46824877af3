import pytest

from consumers.runtime.breaker import MIN_OUTAGES, WINDOW_SECONDS, Breaker
from fanline import Unavailable
from fanline.errors import TimeLimitExceeded
from tests.consumers.runtime.apps import BOTH_KINDS
from tests.support.waiting import eventually


class Clock:
    now = 0

    def __call__(self):
        return self.now


def breaker_after(outages, successes=0, clock=None):
    breaker = Breaker(lambda: None, clock or Clock())
    breaker.succeeded(successes)
    for event_id in outages:
        breaker.failed(event_id, Unavailable())
    return breaker


@pytest.mark.parametrize(
    ("outages", "successes", "state"),
    [
        ("abcd", 0, "closed"),
        ("abcde", 0, "open"),
        ("a" * 50, 0, "closed"),
        ("abcde", 6, "closed"),
        ([str(n) for n in range(49)], 100_000, "closed"),
        ([str(n) for n in range(50)], 100_000, "open"),
    ],
)
def test_it_opens_when_half_of_the_window_is_outages_of_different_events(outages, successes, state):
    assert breaker_after(outages, successes).state == state


def test_old_outages_slide_out_of_the_window():
    clock = Clock()
    breaker = breaker_after("abcd", clock=clock)
    clock.now = WINDOW_SECONDS + 1
    breaker.failed("e", Unavailable())
    assert (breaker.state, breaker.counts()) == ("closed", (0, 1))


def test_the_other_workers_outages_count():
    breaker = breaker_after("a")
    breaker.adopt("closed", others=(0, MIN_OUTAGES - 1))
    assert breaker.verdict == "open"


@pytest.mark.parametrize("error", [ValueError(), Unavailable(destination="one")])
def test_errors_of_single_events_never_open_it(error):
    breaker = breaker_after("")
    for n in range(200):
        breaker.failed(str(n), error)
    assert breaker.state == "closed"


@pytest.mark.parametrize(
    ("error", "verdict"),
    [(Unavailable(), "reopen"), (TimeLimitExceeded(), "reopen"), (ValueError(), "close")],
)
def test_the_first_probe_decides(error, verdict):
    breaker = breaker_after("")
    breaker.adopt("half-open", (0, 0))
    breaker.failed("a", error)
    assert breaker.verdict == verdict


@pytest.mark.parametrize("kind", BOTH_KINDS)
async def test_an_outage_spends_nothing_and_the_backlog_then_drains(shop, pipeline, kind):
    outage = pipeline.directory / "outage"
    outage.touch()
    await shop.declare("retry=Retry.never()")
    ids = await shop.queue_up(kind, *[{"down_while": str(outage)}] * 300)
    pipeline.start("consume", "shop")
    pipeline.start("consume", "shop")

    await pipeline.until("SELECT breaker_probes >= 1 FROM fanline.consumers", True)
    await eventually(lambda: pipeline.depth("shop.worker"), 300)
    outage.unlink()

    await shop.has_effects(ids)
    assert await shop.breaker() == "closed"
    assert {call.attempt for batch in shop.batches() for call in batch} == {1}
    assert await pipeline.depth("posts.dlq") == 0


async def test_one_destination_that_is_down_holds_up_nothing_else(shop, pipeline):
    outage = pipeline.directory / "outage"
    outage.touch()
    await shop.open("retry=Retry.never()")
    down = {"down_while": str(outage), "destination": "a.example"}
    waiting = await pipeline.emit("order.shipped", *[down] * 20)
    await eventually(lambda: len(shop.calls(waiting[0])) > 8)

    others = await pipeline.emit("order.shipped", {})
    await shop.has_effects(others)
    assert await pipeline.value("SELECT breaker_error FROM fanline.consumers") is None
    outage.unlink()
    await shop.has_effects(others + waiting)
