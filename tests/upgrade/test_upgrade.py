"""The upgrade is: stop, `migrate`, `topology declare`, start. The app's writer never stops."""

import asyncio
from collections import defaultdict
from pathlib import Path

import httpx
import pytest
from standardwebhooks import Webhook

from fanline.embedded.ports import free_ports
from tests.support.push import receiving
from tests.support.waiting import eventually
from tests.upgrade.releases import exit_code

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

HERE = Path(__file__).parent
TICK = "2020-02-29T00:00:00Z"
LARGE = 1_500_000
BUILT_IN = ("timeline", "push", "analytics")
TABLES = """
    CREATE TABLE orders (id text);
    CREATE TABLE booked (id text, total numeric, note_length int, vip boolean, library text);
    CREATE TABLE invoices (order_id text, id text);
    CREATE TABLE steps (job text, step int)
"""
EMIT = """
    import os, psycopg
    from fanline import emit

    with psycopg.connect(os.environ["FANLINE_DATABASE_URL"]) as db:
        def order(name, total="1", length=0, **options):
            emit(db, "order.placed", dict(total=total, note="x" * length), event_id=name, **options)
            if total == "1":
                db.execute("INSERT INTO orders VALUES (%s)", [name])

        def three_orders(name):
            order(name), order(name + "-vip", vip=True), order(name + "-large", length={large})

        def mail(kind):
            emit(db, "mail.wanted", kind, event_id=kind.replace(" ", "-"))

        {calls}
"""


class Shop:
    """What the app's owner does and sees."""

    def __init__(self, pipeline, old):
        self._pipeline, self._old = pipeline, old

    async def emit(self, calls):
        await self._old.python(EMIT.format(calls=calls, large=LARGE))

    async def start_writer(self):
        self._writer = self._old.start_script(HERE / "writer.py")
        await self.more_orders()

    async def more_orders(self):
        goal = await self._pipeline.value("SELECT count(*) + 20 FROM orders")

        async def placed():
            assert self._writer.poll() is None, "The writer got an error."
            return await self._pipeline.value("SELECT count(*) >= %s FROM orders", [goal])

        await eventually(placed)

    async def stop_writer(self):
        await self.more_orders()
        (self._pipeline.directory / "closed").touch()
        assert await exit_code(self._writer) == 0

    async def begin_jobs(self):
        """Leaves `export` in a call, its child waiting, and `roll_up` between two steps."""

        async def run(*jobs):
            for job in jobs:
                await self._old.cli("jobs", "run", job, "--tick", TICK)

        await asyncio.gather(run("export", "announce"), run("roll_up"))
        await self._pipeline.until(
            "SELECT count(*) FROM fanline.job_runs WHERE checkpoint::text = '2'", 2
        )

    def open(self):
        (self._pipeline.directory / "open").touch()

    def lines(self, name):
        file = self._pipeline.directory / name
        return file.read_text().splitlines() if file.exists() else []

    def mail_attempts(self):
        attempts = defaultdict(list)
        for event_id, attempt in map(str.split, self.lines("mail.txt")):
            attempts[event_id].append(int(attempt))
        return attempts

    async def column(self, query):
        return sorted(value for (value,) in await self._pipeline.rows(query))

    async def until_invoiced(self):
        missing = "SELECT array_agg(id) FROM (TABLE orders EXCEPT SELECT order_id FROM invoices) o"
        await self._pipeline.until(missing, None, timeout=120)

    async def assert_all_ended_once(self, new):
        await self.until_invoiced()
        await eventually(lambda: self._waiting(new), {}, timeout=120)
        orders = await self.column("TABLE orders")
        assert await self.column("SELECT id FROM booked") == orders
        assert await self.column("SELECT order_id FROM invoices") == orders

        assert self.lines("pages.txt") == ["0", "1", "2", "3"]
        steps = await self._pipeline.rows("TABLE steps ORDER BY job, step")
        assert steps == [("announce", 0), *(("roll_up", step) for step in range(4))]
        jobs = {job["name"]: job["runs"] for job in await new.cli("jobs", "list")}
        for name in ("export", "announce", "roll_up"):
            assert [(run["tick"], run["status"]) for run in jobs[name]] == [(TICK, "succeeded")]
        assert all(process.poll() is None for process in new.processes.values())

    async def _waiting(self, new):
        """The audit's exit code is 0 only if nothing is unaccounted."""
        accounts = await new.cli("audit")
        return {each["consumer"]: each["waiting"] for each in accounts if each["waiting"]}


@pytest.fixture
async def shop(pipeline, old):
    pipeline.configure(app=(str(HERE / "shop.py"),))
    await pipeline.rows(TABLES)
    return Shop(pipeline, old)


@pytest.fixture
async def webhook(pipeline):
    pipeline.extra_environment["FANLINE_PUSH_ALLOW_HOSTS"] = "127.0.0.1"
    async with receiving() as receiver:
        yield receiver


@pytest.fixture
async def http():
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        yield client


async def until_ready(http):
    async def ready():
        try:
            return (await http.get("/readyz")).is_success
        except httpx.TransportError:
            return False

    await eventually(ready, timeout=180)  # Nine processes start at once, beside other tests.


async def post(http, body):
    key = {"Idempotency-Key": body}
    answer = await http.post("/posts", json={"author_id": 1, "body": body}, headers=key)
    return answer.raise_for_status().json()


async def letters(release):
    listed = await release.cli("dlq", "list", "--state", "any")
    return {row["event_id"]: (row["state"], row["reason"], row["attempts"]) for row in listed}


async def test_events_in_every_state_end_once(pipeline, old, new, shop, webhook, http):
    pipeline.configure(app=(*BUILT_IN, *pipeline.settings.app))
    serve = f"serve --port {http.base_url.port}"
    workers = [f"consume {name}" for name in ("shop", *BUILT_IN)]
    everything = ["relay", "scheduler", serve, "consume reports", *workers]

    # Done, dead, edited, discarded and delayed events, and jobs in the middle of a run.
    await old.cli("topology", "declare")
    old.start(*everything)
    await shop.emit(
        "three_orders('done'), order('delayed', delay='1h'), order('dead', '-1'), "
        f"order('edited', '-1', {LARGE}), order('discarded', '-1')"
    )
    await pipeline.publish(b"\xff no envelope", exchange="", key="shop.worker")
    await until_ready(http)
    (await http.put("/users/2/following/1")).raise_for_status()
    device = await http.post(
        "/users/2/devices", json={"provider": "webhook", "address": webhook.url}
    )
    posts = [await post(http, "done")]
    await shop.begin_jobs()
    await pipeline.until("SELECT count(*) FROM invoices", 3)
    await pipeline.until("SELECT pushes FROM fanline.author_totals", 1)

    async def count_letters():
        return len(await letters(old))

    await eventually(count_letters, 4)
    mend = '[{"op": "replace", "path": "/data/total", "value": "7.50"}]'
    await asyncio.gather(
        old.cli("dlq", "edit", "edited", "--patch", mend, "--yes"),
        old.cli("dlq", "discard", "discarded", "--yes"),
        old.stop("scheduler"),
    )
    await shop.start_writer()

    # Retrying and parked events, and a dead one that is still on the broker.
    await shop.emit(
        "order('unarchived', '-1'), [*map(mail, ['retrying', 'doomed', 'parked', 'put off'])]"
    )
    await eventually(shop.mail_attempts, {"retrying": [1, 2], "doomed": [1, 2], "put-off": [1]})
    await eventually(lambda: pipeline.depth("posts.dlq"), 1)
    await old.stop(*workers)
    old.kill("consume reports")
    assert await pipeline.depth("shop.retry.20s") >= 2

    # Queued events, a late copy of a done and of a discarded one, and then unsent events.
    await shop.emit(
        "three_orders('queued'), order('done', '2'), order('discarded', '2'), mail('plain')"
    )
    posts.append(await post(http, "queued"))
    await pipeline.until(
        "SELECT count(*) FROM fanline.event_log WHERE event_type = 'post.created'", 2
    )
    await pipeline.until("SELECT count(*) FROM fanline.outbox WHERE event_id LIKE 'queued%'", 0)
    await old.stop("relay")
    await shop.emit("three_orders('unsent')")
    posts.append(await post(http, "unsent"))
    await old.stop(serve)

    await new.cli("migrate")
    await shop.more_orders()
    await new.cli("topology", "declare")
    shop.open()
    new.start(*everything, "dlq archive")

    await until_ready(http)
    assert await post(http, "done") == posts[0]
    posts.append(await post(http, "new"))
    await pipeline.until("SELECT count(*) FROM invoices WHERE order_id LIKE 'unsent%'", 3)
    await shop.stop_writer()
    assert (await new.cli("dlq", "replay", "edited"))["outcome"] == "finished"
    await pipeline.rows("INSERT INTO orders VALUES ('edited')")
    # Their hour passes.
    due = await shop.column(
        "UPDATE fanline.outbox SET available_at = now() "
        "WHERE available_at > now() + interval '30 minutes' RETURNING event_id"
    )
    assert due == ["delayed", "put-off"]
    attempts = {"retrying": [1, 2, 3], "doomed": [1, 2, 3], "put-off": [1, 2]}
    attempts |= {"parked": [1], "plain": [1]}
    await eventually(shop.mail_attempts, attempts)
    await shop.assert_all_ended_once(new)
    assert shop.mail_attempts() == attempts

    booked = {name: rest for name, *rest in await pipeline.rows("TABLE booked")}
    for state in ("done", "queued", "unsent"):
        assert booked[f"{state}-large"][1] == LARGE and booked[f"{state}-vip"][2]
        assert Path(booked[state][3]).is_relative_to(old.site) == (state == "done")
    assert booked["edited"][:2] == [7.5, LARGE]

    published = ["done", "queued", "queued-vip", "queued-large", "edited"]
    invoices = dict(await pipeline.rows("TABLE invoices"))
    assert [invoices[name] for name in published] == await old.python(f"""
        import json
        from fanline.testing import make_event

        events = [make_event("order.placed", None, event_id=name) for name in {published}]
        print(json.dumps([event.follow_up_id("invoice") for event in events]))
    """)

    ended = await letters(new)
    assert ended.pop("edited")[0] in ("replayed", "done")
    assert ended == {
        "dead": ("open", "permanent", 1),
        "unarchived": ("open", "permanent", 1),
        "discarded": ("discarded", "permanent", 1),
        "doomed": ("open", "exhausted", 3),
        None: ("open", "malformed", 1),
    }
    [doomed], [edited] = await asyncio.gather(
        new.cli("dlq", "show", "doomed"), new.cli("dlq", "show", "edited")
    )
    assert [failure["attempt"] for failure in doomed["history"]] == [1, 2, 3]
    assert edited["original_body_base64"] not in (None, edited["body_base64"])

    timeline = (await http.get("/users/2/timeline")).json()["posts"]
    assert [each["id"] for each in timeline] == [each["id"] for each in reversed(posts)]
    signed = Webhook(device.json()["secret"])
    pushed = [signed.verify(each.body, each.headers)["body"] for each in webhook.requests]
    assert sorted(pushed) == sorted(each["body"] for each in posts)
    totals = (await http.get("/analytics/authors/1")).json()
    assert (totals["posts"], totals["pushes"]) == (4, 4)


async def test_old_processes_left_running_lose_and_double_nothing(pipeline, old, new, shop):
    everything = ["relay", "consume shop", "consume reports"]
    await old.cli("topology", "declare")
    old.start(*everything)
    await shop.start_writer()
    await shop.begin_jobs()
    await eventually(lambda: shop.column("SELECT id FROM invoices"))

    await new.cli("migrate")
    await shop.more_orders()
    await new.cli("topology", "declare")
    await shop.emit("three_orders('declared')")
    shop.open()
    # An old worker cannot read a pack, and must not make a dead letter of one.
    await shop.emit("[order(f'packed-{n}', '-1' if n == 70 else '1') for n in range(300)]")
    new.start("relay", "dlq archive")
    await pipeline.until("SELECT sum(events) >= 300 FROM fanline.packs", True)
    new.start(*everything[1:])

    await eventually(lambda: shop.column(f"SELECT id FROM booked WHERE library !~ '^{old.site}'"))
    await shop.stop_writer()
    await shop.assert_all_ended_once(new)
    await eventually(lambda: letters(new), {"packed-70": ("open", "permanent", 1)})
