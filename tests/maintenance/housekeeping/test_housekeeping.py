import re
from datetime import timedelta
from pathlib import Path
from unittest.mock import ANY

import pytest

from fanline import Consumer
from fanline.app import load_consumers
from fanline.errors import UsageError
from fanline.jobs.graph import job_graph
from fanline.jobs.manual import request_run
from fanline.maintenance.housekeeping import HOUSEKEEPING, with_housekeeping
from fanline.maintenance.housekeeping.expiry import expiries
from fanline.maintenance.monitoring.retention import holding_back
from fanline.migrations.runner import shipped
from fanline.outbox_relay.accounting import observing
from fanline.producers.app import app as post_service
from fanline.settings import Settings
from fanline.store import event_log, expiry, inbox
from fanline.store import jobs as job_store
from fanline.store.consumers import register
from fanline.topology.declare import declare_app
from tests.support.waiting import eventually

OLD = "now() - interval '15 days'"
# docs/how-to/jobs.md says why each of them needs no expiry.
BOUNDED_OTHERWISE = """
    alerts breakers consumers expected held installation migrations outbox outcome_counts
    replacements samples shedding subscriptions watermarks limit_overrides timers finished_numbers
    packs sources history_requests subscribers subscriber_types unsent processes day_points marks
    reading_turn author_totals blocks devices feed_settings follower_counts follows mutes posts
    timeline_entries timeline_floors users
"""


@pytest.fixture
def run_job(jobs, pipeline, monkeypatch):
    monkeypatch.setattr(observing, "SECONDS_APART", 0)

    async def run(name):
        settings = pipeline.settings
        await jobs.load(
            with_housekeeping(settings, load_consumers(post_service.consumers))[HOUSEKEEPING]
        )
        await request_run(settings, jobs.db, jobs.graph[name], None, actor="test")
        await jobs.work()
        [ran] = await job_store.runs(jobs.db, name, limit=1)
        assert ran.status == "succeeded"
        return ran

    return run


@pytest.fixture
async def subscribed(db):
    async def handle(events, db): ...

    consumers = [Consumer(name) for name in ("billing", "mail")]
    for consumer in consumers:
        consumer.transactional("paid")(handle)
    await register(db, consumers, revive=True)
    await db.execute("UPDATE fanline.subscriptions SET since = now() - interval '20 days'")


async def column(db, query):
    return sorted(value for (value,) in await (await db.execute(query)).fetchall())


async def log(db, event_id, *, done=(), at=OLD, target=None, event_type="paid"):
    await db.execute(
        "INSERT INTO fanline.event_log (id, published_at, occurred_at, bytes, vip, event_id, "
        "event_type, target, payload) "
        f"VALUES (hashtext(%s), {at}, now(), 2, false, %s, %s, %s, '1')",
        [event_id, event_id, event_type, target],
    )
    await mark_done(db, event_id, *done)


async def mark_done(db, event_id, *consumers, at=OLD):
    query = f"INSERT INTO fanline.inbox VALUES ({at}, false, %s, %s)"
    for consumer in consumers:
        await db.execute(query, [consumer, event_id])


async def letter(db, event_id, state, resolved_at="NULL", actions="{}"):
    await db.execute(
        "INSERT INTO fanline.dead_letters (consumer, event_id, state, dead_at, resolved_at, "
        f"action_ids, reason, error, body) VALUES ('mail', %s, %s, {OLD}, {resolved_at}, %s, "
        "'permanent', '', '')",
        [event_id, state, actions],
    )


async def test_no_table_grows_for_ever(db, database_settings):
    """A new table needs a line in `expiries` or here, and a row in docs/how-to/jobs.md."""
    tables = await column(db, "SELECT tablename::text FROM pg_tables WHERE schemaname = 'fanline'")
    consumers = load_consumers(post_service.consumers)
    expired = [*expiries(database_settings), *post_service.expiries(consumers)]
    assert tables == sorted([*expired, *BOUNDED_OTHERWISE.split()])
    manual = (Path(__file__).parents[3] / "docs/how-to/jobs.md").read_text()
    rows = re.findall(r"^\| (`.*?) \|", manual.partition("### Retention")[2], re.M)
    assert tables == sorted(re.findall(r"`(\w+)`", " ".join(rows)))


async def test_keys_places_and_gates_expire_once_they_are_unused(db, subscribed, run_job):
    await db.execute(f"""
        INSERT INTO fanline.outbox (event_type, key, available_at)
        VALUES ('paid', 'pending', now() + '1 day');
        INSERT INTO fanline.keys (key) VALUES ('unused'), ('logged'), ('dead');
        UPDATE fanline.keys SET used_at = {OLD};
        INSERT INTO fanline.keys (key) VALUES ('recent');
        INSERT INTO fanline.places
        VALUES (1, {OLD}, 0, 'mail', 'old'), (1, now(), 0, 'mail', 'recent');
        INSERT INTO fanline.gates (consumer, handler, for_key, value, events, since, paused_until)
        VALUES ('mail', 'paid', false, 'empty', 0, {OLD}, NULL),
               ('mail', 'paid', false, 'paused', 0, {OLD}, now() + '1 hour'),
               ('mail', 'paid', false, 'waited at', 1, {OLD}, NULL)
    """)
    await log(db, "outstanding")
    await letter(db, "dead", "open")
    await db.execute("UPDATE fanline.event_log SET key = 'logged', seq = 1")
    await db.execute("UPDATE fanline.dead_letters SET key = 'dead', seq = 2")

    await run_job("housekeeping.expire")

    kept = ["dead", "logged", "pending", "recent"]
    assert await column(db, "SELECT key FROM fanline.keys") == kept
    assert await column(db, "SELECT key FROM fanline.places") == ["recent"]
    assert await column(db, "SELECT value FROM fanline.gates") == ["paused", "waited at"]


@pytest.mark.parametrize("step_rows", [1, 10_000])
async def test_only_what_nobody_needs_expires(db, subscribed, run_job, monkeypatch, step_rows):
    monkeypatch.setattr(expiry, "STEP_ROWS", step_rows)
    both = ("billing", "mail")
    await log(db, "outstanding", done=["billing"])
    await log(db, "dead", done=["billing"])
    await letter(db, "dead", "open")
    await log(db, "recent", done=both, at="now()")
    await log(db, "done", done=both)
    await log(db, "targeted", done=["mail"], target="mail")
    await log(db, "unwanted", event_type="shipped")
    await log(db, "before-subscribing", at="now() - interval '30 days'")
    for event_id, resolved_at in (("discarded-lately", "now()"), ("discarded", OLD)):
        await log(db, event_id, done=both)
        await letter(db, event_id, "discarded", resolved_at)
    await log(db, "sent-again", done=both)
    await db.execute("INSERT INTO fanline.outbox (event_id, event_type) VALUES ('sent-again', 'x')")
    await mark_done(db, "done-lately", "mail", at="now()")
    await db.execute(
        "INSERT INTO fanline.attempts (consumer, event_id, attempt, outcome, last_at, error) "
        f"SELECT 'mail', id, n, 'retried', {OLD}, '' "
        "FROM unnest('{done, dead, outstanding}'::text[]) id, generate_series(1, 2) n"
    )

    run = await run_job("housekeeping.expire")

    removed = {"event_log": 7, "dead_letters": 1, "inbox": 5, "attempts": 2}
    assert run.checkpoint == {"removed": removed}
    assert (run.step > 10) == (step_rows == 1)
    kept = ["dead", "outstanding", "recent"]
    assert await column(db, "SELECT event_id FROM fanline.event_log") == kept
    letters = await column(db, "SELECT event_id FROM fanline.dead_letters")
    assert letters == ["dead", "discarded-lately"]
    guarded = sorted([*kept, "discarded-lately", "sent-again", "done-lately"])
    assert await column(db, "SELECT DISTINCT event_id FROM fanline.inbox") == guarded


@pytest.mark.parametrize(("waited", "rests"), [("0.5 s", False), ("5 s", True)])
async def test_expiry_gives_way_to_a_backlog_for_a_while(db, run_job, monkeypatch, waited, rests):
    monkeypatch.setattr("fanline.maintenance.housekeeping.expiry._LONGEST_REST", timedelta(0, 1))
    looks, look = [], event_log.is_taking_backlog

    async def noted(own):
        looks.append(await look(own))
        return looks[-1]

    monkeypatch.setattr(event_log, "is_taking_backlog", noted)
    await log(db, "old")
    await db.execute(
        "INSERT INTO fanline.event_log (id, published_at, occurred_at, bytes, vip, event_id, "
        "event_type, payload) SELECT n, at, at - %s::interval, 2, false, n, 'paid', '1' "
        "FROM generate_series(1, 1000) n, (SELECT now() + '1 hour' AS at) never_ending",
        [waited],
    )
    run = await run_job("housekeeping.expire")
    assert (any(looks), run.checkpoint) == (rests, {"removed": {"event_log": 1}})


async def test_a_retired_consumer_holds_nothing(db, subscribed, run_job):
    await log(db, "paid", done=["billing"])
    await db.execute("UPDATE fanline.consumers SET retired_at = now() WHERE name = 'mail'")
    run = await run_job("housekeeping.expire")
    assert run.checkpoint == {"removed": {"event_log": 1, "inbox": 1}}


async def test_a_copy_outside_the_lanes_keeps_its_inbox_row(db, subscribed, run_job):
    for event_id in ("retrying", "held", "in-hand", "gone"):
        await mark_done(db, event_id, "mail")
    await db.execute("""
        INSERT INTO fanline.expected VALUES ('mail', 'retrying', false, now() + interval '1 day');
        INSERT INTO fanline.held (gate, rank, vip, consumer, event_type, event_id, headers, body)
        VALUES (0, 0, false, 'mail', 'paid', 'held', '{}', '');
        INSERT INTO fanline.workers
            (id, consumer, host, pid, seen_at, in_flight, answer)
        VALUES ('w', 'mail', '', 1, now() - interval '9 s', 1, '[{"held": ["in-hand"]}]')
    """)
    await run_job("housekeeping.expire")
    assert await column(db, "SELECT event_id FROM fanline.inbox") == ["held", "in-hand", "retrying"]


async def test_a_stopped_consumers_copies_have_no_second_effect(db, shop, pipeline, run_job):
    foreign = {"event_type": "order.paid", "data": {}}
    foreign |= {"event_id": "foreign", "occurred_at": "2030-01-01T00:00:00Z"}
    await shop.declare()
    done = await shop.queue_up("order.paid", *[{}] * 10)
    await pipeline.publish(foreign)
    worker = pipeline.start("consume", "shop")
    await shop.has_effects([*done, "foreign"])
    await worker.terminate()
    await db.execute(
        "INSERT INTO fanline.outbox (event_id, event_type) SELECT unnest(%s::text[]), 'order.paid'",
        [done],
    )
    await pipeline.relay_once()
    await pipeline.publish(foreign)
    assert await holding_back(db) == []
    await db.execute("""
        UPDATE fanline.event_log SET published_at = published_at - interval '15 days';
        UPDATE fanline.subscriptions SET since = since - interval '15 days';
        UPDATE fanline.inbox SET done_at = done_at - interval '15 days'
    """)

    assert (await run_job("housekeeping.expire")).checkpoint == {"removed": {}}
    [holder] = await holding_back(db)
    assert (holder.consumer, holder.why) == ("shop", "no worker runs")
    assert "shop holds back rows" in (await pipeline.cli("status")).out

    owed = await shop.queue_up("order.paid", *[{}] * 100)
    pipeline.start("consume", "shop")
    await pipeline.until("SELECT count(*) FROM fanline.inbox WHERE consumer = 'shop'", 111)
    assert await shop.effects() == sorted([*done, "foreign", *owed])
    run = await run_job("housekeeping.expire")
    assert run.checkpoint == {"removed": {"event_log": 20, "inbox": 11}}
    assert await holding_back(db) == []


async def test_the_inbox_is_walked_to_its_last_page(db, run_job, monkeypatch):
    monkeypatch.setattr(inbox, "STEP_PAGES", 2)
    await db.execute(
        f"INSERT INTO fanline.inbox SELECT CASE WHEN n % 50 = 0 THEN {OLD} ELSE now() END, false, "
        "'mail', n FROM generate_series(1, 2000) n"
    )
    run = await run_job("housekeeping.expire")
    assert run.checkpoint == {"removed": {"inbox": 40}}
    assert run.step > 3


async def test_each_other_table_loses_its_old_row_only(db, subscribed, run_job, monkeypatch):
    monkeypatch.setenv("FANLINE_RETENTION", "20d")
    rows = {
        "idempotency_keys": "(author_id, post_id, used_at, key, event_id, fingerprint) "
        "SELECT n, n, at, 'k', 'e', ''",
        "push_deliveries": "(post_id, device_id, user_id, author_id, planned_at) "
        "SELECT n, n, n, n, at",
        "crash_marks": "SELECT 'mail', n, 'worker', at",
        "workers": "SELECT n, 'mail', 'host', n, at, CASE n WHEN 1 THEN now() ELSE at END, 0",
        "rewinds": "(consumer, request, started_at, until, after_at) SELECT 'mail', n, at, at, at",
        "dead_letter_actions": "SELECT n, 'edit', 'me', at, 1, '', ''",
        "jobs": "SELECT n, 'mail', '@daily', 'UTC', '{}', false, at, at",
    }
    ages = f"(VALUES (1, {OLD}), (2, now() - interval '21 days')) AS ages (n, at)"
    for table, select in rows.items():
        await db.execute(f"INSERT INTO fanline.{table} {select} FROM {ages}")
    await db.execute(
        "INSERT INTO fanline.dead_letter_actions VALUES (3, '', '', 'epoch', 1, '', '')"
    )
    await letter(db, "edited", "open", actions="{3}")
    assert (await run_job("housekeeping.expire")).checkpoint == {"removed": dict.fromkeys(rows, 1)}


async def test_follows_that_an_import_left_uncounted_are_counted(db, run_job):
    await db.execute(
        "SELECT fanline.import_follows('{1,2,3}', '{8,9,9}', NULL, count_later => true)"
    )
    await run_job("housekeeping.expire")
    counts = await db.execute("SELECT * FROM fanline.follower_counts ORDER BY 1")
    assert await counts.fetchall() == [(8, 1), (9, 2)]


async def test_old_hours_go_and_every_total_stays(db, run_job, monkeypatch):
    monkeypatch.setattr(expiry, "STEP_ROWS", 2)
    await db.execute("""
        SELECT fanline.count_activity(
            ARRAY[author], ARRAY[now() - years * interval '1 year'], '{posts}', ARRAY[years])
        FROM generate_series(1, 3) author, unnest('{4, 6, 7}'::integer[]) years
    """)
    run = await run_job("housekeeping.expire")
    assert run.checkpoint == {"removed": {"author_hours": 6, "hourly_totals": 2}}
    assert await column(db, "SELECT posts FROM fanline.author_totals") == [17, 17, 17]
    assert await column(db, "SELECT posts FROM fanline.author_hours") == [4, 4, 4]
    assert await column(db, "SELECT posts FROM fanline.hourly_totals") == [12, 39]

    await db.execute("SELECT fanline.erase_user(1); SELECT fanline.erase_counts('{1}')")
    assert await column(db, "SELECT posts FROM fanline.hourly_totals") == [8, 26]


async def test_a_run_stays_while_anything_depends_on_it(db, run_job):
    await db.execute("""
        INSERT INTO fanline.jobs VALUES ('parent', 'mail', '@daily', 'UTC', '{}', false, now());
        INSERT INTO fanline.job_runs (job, tick, consumer, parents, status, finished_at)
        SELECT job, make_timestamptz(2020, 1, day, 0, 0, 0, 'UTC'), 'mail', parents::text[], status,
               'epoch'
        FROM (VALUES ('parent', 1, '{}', 'succeeded'), ('parent', 2, '{}', 'failed'),
                     ('parent', 3, '{}', 'succeeded'), ('child', 3, '{parent,other}', 'held'),
                     ('parent', 4, '{}', 'succeeded'), ('parent', 5, '{}', 'succeeded')
        ) AS runs (job, day, parents, status)
    """)
    await mark_done(db, "job:parent:20200104T000000Z", "mail", at="now()")
    await run_job("housekeeping.expire")
    assert [run.tick.day for run in await job_store.runs(db, "parent", limit=9)] == [5, 4, 3, 2]


async def test_timelines_are_trimmed_in_steps(db, run_job):
    await db.execute("""
        UPDATE fanline.feed_settings SET timeline_cap = 10;
        INSERT INTO fanline.timeline_entries
        SELECT reader, post FROM generate_series(1, 3) reader, generate_series(1, 25000) post
    """)
    run = await run_job("housekeeping.trim")
    [left] = await column(db, "SELECT count(*) FROM fanline.timeline_entries")
    assert (run.step, run.checkpoint["removed"]) == (1, 75_000 - left)
    assert left <= 30


async def test_a_queued_tick_of_release_1s_audit_does_no_harm(db, pipeline):
    async def audit(run, db): ...

    old = Consumer(HOUSEKEEPING)
    old.cron("@hourly", name="housekeeping.audit")(audit)
    [job] = job_graph([old]).values()
    await declare_app(pipeline.settings, [old])
    await request_run(pipeline.settings, db, job, None, actor="test")
    await pipeline.relay_once()
    await db.execute(
        "INSERT INTO fanline.outbox (event_type, target, vip) "
        "SELECT event_type, target, vip FROM fanline.event_log"
    )
    [upgrade] = [each.sql for each in shipped() if each.name == "0014_accounting"]
    await db.execute(upgrade[upgrade.index("DELETE FROM fanline.outbox") :].partition("ALTER")[0])

    pipeline.start("scheduler")
    await eventually(lambda: pipeline.counts(HOUSEKEEPING), {"ignored": 1})
    for table in ("outbox", "job_runs", "jobs"):
        assert not await column(db, f"SELECT 1 FROM fanline.{table} t WHERE t::text ~ '[.]audit'")


async def test_housekeepings_own_lost_event_is_sent_again(db, jobs, database_settings):
    await jobs.load(with_housekeeping(database_settings, {})[HOUSEKEEPING])
    await jobs.plan("00:20")
    lost = await jobs.take()
    await db.execute("SELECT fanline.mend_job_runs()")
    assert await jobs.take() is None
    await db.execute("UPDATE fanline.job_runs SET changed_at = now() - interval '2 hours'")
    await db.execute("SELECT fanline.mend_job_runs()")
    assert await jobs.take() == lost == (ANY, "fanline.job.housekeeping.expire", HOUSEKEEPING)


def test_an_app_gets_no_work_for_consumers_that_it_lacks(monkeypatch):
    monkeypatch.setenv("FANLINE_PUSH_MAX_AGE", "nonsense")
    settings, own = (
        Settings.model_construct(),
        {name: Consumer(name) for name in post_service.consumers},
    )
    housekeeping = with_housekeeping(settings, own)[HOUSEKEEPING]
    assert sorted(housekeeping.jobs) == ["housekeeping.expire"]
    assert all(handler.transactional for handler in housekeeping.handlers.values())
    assert "push_deliveries" not in post_service.expiries(own)
    with pytest.raises(UsageError, match="fanline's own"):
        with_housekeeping(settings, {HOUSEKEEPING: housekeeping})
