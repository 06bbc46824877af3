"""Limits hold across workers, are fair, and spend no attempt."""

from contextlib import closing

import pytest

from tests.chaos.proxy import Proxy
from tests.support.waiting import eventually

TIMED = """
    @shop.external("call", OPTIONS)
    async def call(event):
        began = time.time()
        while os.path.exists("stuck") or time.time() < began + event.data.get("takes", 0):
            await asyncio.sleep(0.01)
        with open("times", "a") as file:
            file.write(f"{event.data['tenant']} {began} {time.time()} {event.attempt}\\n")
"""
PER = 'per=lambda event: event.data["tenant"]'


def calls(pipeline, tenant):
    file = pipeline.directory / "times"
    lines = map(str.split, file.read_text().splitlines() if file.exists() else [])
    return sorted((float(a), float(b), int(n)) for who, a, b, n in lines if who == tenant)


def most_at_once(spans):
    return max(sum(began <= at < ended for began, ended, _ in spans) for at, _, _ in spans)


async def lines(pipeline):
    [limit] = (await pipeline.cli("limits", "list", "--json")).json
    return {n["per"]: (n["waiting"], n["running"], n["held_by"]) for n in limit["lines"]}


async def test_a_rate_holds_for_each_value_across_workers(app, pipeline):
    await app.declare(TIMED.replace("OPTIONS", f'rate="20/s", {PER}'))
    ids = await app.queue_up("call", *[{"tenant": "a"}, {"tenant": "b"}] * 50)
    app.work(), app.work()
    await app.until_done(ids)
    for tenant in "ab":
        starts = [began for began, _, _ in calls(pipeline, tenant)]
        assert len(starts) == 50
        assert starts[-1] - starts[0] > 49 / 20 - 0.1
        assert {attempt for *_, attempt in calls(pipeline, tenant)} == {1}
    assert calls(pipeline, "b")[0] < calls(pipeline, "a")[25]
    assert await pipeline.value("SELECT count(*) FROM fanline.attempts") == 0


async def test_max_running_holds_for_each_value_across_workers(app, pipeline):
    await app.declare(TIMED.replace("OPTIONS", f"max_running=3, {PER}"))
    ids = await app.queue_up("call", *[{"tenant": t, "takes": 0.05} for t in "ab"] * 40)
    app.work(), app.work(), app.work()
    await app.until_done(ids)
    assert [most_at_once(calls(pipeline, tenant)) for tenant in "ab"] == [3, 3]


async def test_a_worker_that_was_taken_for_dead_does_not_use_its_old_place(app, pipeline, db):
    await app.declare(TIMED.replace("OPTIONS", 'rate="20/m", max_running=1'))
    ids = await app.queue_up("call", *[{"tenant": "a"}] * 2)
    app.work()
    takers = "SELECT array_agg(taken_by IS NOT NULL ORDER BY id) FROM fanline.held"
    await pipeline.until("SELECT count(*) FROM fanline.inbox", 1)
    await pipeline.until(takers, [False])
    async with db.transaction():
        await db.execute("LOCK fanline.inbox")  # The worker reads it before each call.
        await pipeline.until(takers, [True])
        old = await pipeline.value(backend := "SELECT max(backend) FROM fanline.workers")
        await pipeline.rows(
            "SELECT pg_terminate_backend(backend, 5000) FROM fanline.workers; "
            "INSERT INTO fanline.workers (id, consumer, host, pid, in_flight, seen_at) "
            "VALUES ('other', 'shop', 'elsewhere', 1, 1, 'infinity'); "
            "UPDATE fanline.held SET taken_by = 'other'"
        )
        await pipeline.until(f"SELECT ({backend}) <> {old}", True)

    await pipeline.until(takers, [True, False])
    assert len(calls(pipeline, "a")) == 1
    await pipeline.rows("DELETE FROM fanline.workers WHERE id = 'other'")
    await app.until_done(ids)


@pytest.mark.slow
async def test_the_first_worker_back_from_an_outage_leaves_the_others_their_places(app, pipeline):
    await app.declare(TIMED.replace("OPTIONS", "max_running=1"))
    (pipeline.directory / "stuck").touch()
    ids = await app.queue_up("call", {"tenant": "a"})
    app.work()
    await pipeline.until("SELECT count(taken_by) FROM fanline.held", 1)
    await pipeline.until("SELECT pg_postmaster_start_time() < now() - interval '15 s'", True)
    old = await pipeline.value(backend := "SELECT max(backend) FROM fanline.workers")
    await pipeline.rows("SELECT pg_terminate_backend(backend, 5000) FROM fanline.workers")
    await pipeline.until(f"SELECT ({backend}) <> {old}", True)
    await pipeline.rows(
        "INSERT INTO fanline.workers (id, consumer, host, pid, in_flight, backend, seen_at) "
        f"VALUES ('other', 'shop', 'elsewhere', 1, 1, {old}, now() - interval '20 s'); "
        "UPDATE fanline.held SET taken_by = 'other'"
    )

    await pipeline.until("SELECT count(*) FROM fanline.held WHERE taken_by = 'other'", 0)
    back_for = await pipeline.value(
        f"SELECT now() - backend_start FROM pg_stat_activity WHERE pid = ({backend})"
    )
    assert back_for.total_seconds() >= 5
    (pipeline.directory / "stuck").unlink()
    await app.until_done(ids)


@pytest.mark.slow
async def test_a_killed_workers_places_are_freed_and_a_frozen_ones_are_not(app, pipeline):
    await app.declare(TIMED.replace("OPTIONS", "max_running=2"))
    (pipeline.directory / "stuck").touch()
    ids = await app.queue_up("call", *[{"tenant": "a"}] * 5)
    first = app.work()
    await eventually(lambda: lines(pipeline), {"": (3, 2, "max_running")})
    takers = "SELECT array_agg(taken_by) FROM fanline.held WHERE taken_by IS NOT NULL"
    before = await pipeline.value(takers)
    first.freeze()
    app.work()
    await pipeline.until(
        "SELECT bool_or(seen_at < now() - interval '8 s') FROM fanline.workers", True
    )
    assert await pipeline.value(takers) == before
    first.kill()
    (pipeline.directory / "stuck").unlink()
    await app.until_done(ids)


@pytest.mark.slow
async def test_a_worker_that_alone_loses_postgresql_keeps_its_place_and_no_backlog(app, pipeline):
    await app.declare("""
        @shop.external("call", max_running=1)
        async def call(event):
            note(event)
            while event.data["hangs"] and os.path.exists("stuck"):
                await asyncio.sleep(0.01)
    """)
    (pipeline.directory / "stuck").touch()
    [first] = await app.queue_up("call", {"hangs": True})
    await pipeline.until("SELECT pg_postmaster_start_time() < now() - interval '15 s'", True)
    with closing(Proxy()) as proxy:
        url = await proxy.in_front_of(pipeline.settings.database_url)
        pipeline.start("consume", "shop", FANLINE_DATABASE_URL=url)
        await eventually(app.calls, {first: 1})
        taker = await pipeline.value("SELECT taken_by FROM fanline.held")
        app.work()
        await pipeline.until("SELECT count(*) FROM fanline.workers", 2)
    # The broker gives some of them to the worker that is cut off.
    later = await app.queue_up("call", *[{"hangs": False}] * 10)
    await pipeline.until(
        "SELECT bool_or(seen_at < now() - interval '9 s') FROM fanline.workers", True
    )
    assert app.calls() == {first: 1}
    assert await pipeline.value("SELECT max(taken_by) FROM fanline.held") == taker

    (pipeline.directory / "stuck").unlink()
    await app.until_done(later)
    assert app.calls()[first] == 1


@pytest.mark.parametrize("options", ['rate="5/s"', "max_running=1", "concurrency=1"])
async def test_a_quiet_tenant_does_not_wait_for_a_busy_one(app, pipeline, options):
    await app.declare(TIMED.replace("OPTIONS", f"{options}, {PER}"))
    await app.queue_up("call", *[{"tenant": "busy", "takes": 0.2}] * 5000)
    quiet = await app.queue_up("call", {"tenant": "quiet"})
    app.work()
    await app.until_done(quiet)
    assert len(calls(pipeline, "busy")) < 100


async def test_a_429_slows_its_own_value_alone(app, pipeline):
    await app.declare(f"""
        class TooMany(Exception):
            status_code, headers = 429, {{"Retry-After": "3600"}}

        @shop.external("call", concurrency=1, {PER})
        def call(event):
            note(event)
            if event.data["tenant"] == "busy":
                raise TooMany
    """)
    busy = await app.queue_up("call", *[{"tenant": "busy"}] * 30)
    app.work()
    await eventually(lambda: lines(pipeline), {"busy": (29, 0, "retry_after")})
    await app.until_done(await app.queue_up("call", *[{"tenant": "calm"}] * 30))
    assert len(app.calls().keys() & set(busy)) == 1
    assert not await app.is_breaker_open()


async def test_an_operator_changes_a_limit_and_the_autoscaler_adds_no_worker(app, pipeline):
    await app.declare(TIMED.replace("OPTIONS", f'rate="1/h", {PER}'))
    ids = await app.queue_up("call", *[{"tenant": "a"}] * 20, *[{"tenant": "b"}] * 20)

    async def planned():
        tuning = {"FANLINE_EVENTS_PER_WORKER": "2", "FANLINE_MAX_WORKERS": "5"}
        return (await pipeline.cli("autoscale", "--dry-run", "--json", **tuning)).json[0]["workers"]

    assert await planned() == 1
    app.work()
    await eventually(lambda: lines(pipeline), dict.fromkeys("ab", (19, 0, "rate")))
    assert await planned() == 1

    shown = await pipeline.cli("limits", "set", "shop", "call", "--rate", "500/s", "--per", "a")
    assert "500/s" in shown.out and "1/h" in shown.out
    await app.until_done(ids[:20])
    await pipeline.cli("limits", "reset", "shop", "call")
    await app.queue_up("call", {"tenant": "a"})
    await eventually(lambda: lines(pipeline), {"a": (1, 0, "rate"), "b": (19, 0, "rate")})

    for wrong, message in [
        (["call", "--rate", "fast"], "is no rate"),
        (["call"], "Give --rate"),
        (["other", "--rate", "1/s"], "Name one of these"),
    ]:
        assert message in (await pipeline.cli("limits", "set", "shop", *wrong, code=None)).err


async def test_an_operators_limit_outlasts_a_change_of_the_handlers_types(app, pipeline):
    source = TIMED.replace("OPTIONS", "max_running=5")
    await app.declare(source)
    await pipeline.cli("limits", "set", "shop", "call", "--max-running", "0")
    await app.declare(source.replace('"call"', '"added", "call"'))
    ids = await app.queue_up("added", {"tenant": "a"})
    app.work()
    await pipeline.until("SELECT bool_or(open_at > now()) FROM fanline.gates", True)
    assert await lines(pipeline) == {"": (1, 0, "max_running")}
    await pipeline.cli("limits", "set", "shop", "call", "--max-running", "1")
    await app.until_done(ids)


@pytest.mark.parametrize("options", ['rate="100/s"', "timeout=5"])
async def test_a_deploy_that_raises_or_drops_a_rate_frees_the_backlog(app, pipeline, options):
    await app.declare(TIMED.replace("OPTIONS", 'rate="1/h"'))
    ids = await app.queue_up("call", *[{"tenant": "a"}] * 3)
    old = app.work()
    await eventually(lambda: lines(pipeline), {"": (2, 0, "rate")})
    await old.terminate()
    await app.declare(TIMED.replace("OPTIONS", options))
    app.work()
    await app.until_done(ids)


async def test_a_reset_ends_a_pause_and_what_outlasted_its_option(app, pipeline):
    await app.declare(TIMED.replace("OPTIONS", PER))
    await pipeline.cli("limits", "set", "shop", "call", "--per", "a", "--max-running", "0")
    ids = await app.queue_up("call", {"tenant": "a"})
    old = app.work()
    await eventually(lambda: lines(pipeline), {"a": (1, 0, "max_running")})
    await old.terminate()
    await pipeline.rows("UPDATE fanline.gates SET paused_until = now() + '1 day'")
    await app.declare(TIMED.replace("OPTIONS", "timeout=5"))
    assert "no change counts" in (await pipeline.cli("limits", "list", COLUMNS="200")).out
    await pipeline.cli("limits", "reset", "shop", "call", "--per", "a")
    assert (await pipeline.cli("limits", "list", "--json")).json == []
    app.work()
    await app.until_done(ids)


async def test_a_per_that_raises_fails_its_event_and_odd_values_are_values(app, pipeline):
    await app.declare(TIMED.replace("OPTIONS", f'retry=["50ms"], max_running=1, {PER}'))
    bad, *good = await app.queue_up(
        "call", {}, *[{"tenant": t} for t in (7, None, "x" * 9000, "\0")]
    )
    app.work()
    assert await app.dead(1) == {bad: ("exhausted", 2)}
    assert await pipeline.value("SELECT error_type FROM fanline.dead_letters") == "KeyError"
    await app.until_done(good)


async def test_a_transactional_handler_has_limits_and_one_value_in_a_batch(app, pipeline):
    await app.declare(f"""
        @shop.transactional("call", max_running=1, batch_size=7, {PER})
        def record(events, db):
            [tenant] = {{event.data["tenant"] for event in events}}
            assert db.execute("SELECT pg_try_advisory_xact_lock(%s)", [tenant]).fetchone()[0]
            note(*events)
            time.sleep(0.02)
    """)
    ids = await app.queue_up("call", *[{"tenant": 1}, {"tenant": 2}] * 70)
    app.work(), app.work()
    await app.until_done(ids)
    assert max(map(len, app.batches())) == 7
    assert await pipeline.value("SELECT count(*) FROM fanline.attempts") == 0
