"""`pipeline` and `latency`: posts through timelines, pushes and analytics."""

import asyncio
import base64
import random
import secrets
import time
from collections.abc import Awaitable, Callable
from statistics import median, quantiles

from standardwebhooks import Webhook, WebhookVerificationError

from benchmarks.compare.measured import Measured, per_thousand
from benchmarks.compare.run import Disqualified, Run
from fanline import emit_async, emit_many_async
from fanline.lifecycle import task_group
from fanline.postgres import database
from fanline.postgres.queries import fetch

POSTS_PER_SECOND = 100
_WARM_UP_POSTS = 200
_SETTLING_POSTS = 50
_SECRET = "whsec_" + base64.b64encode(secrets.token_bytes(24)).decode()
_ENTRIES_PER_PAGE = 185

_DEVICES = """
    INSERT INTO fanline.devices (user_id, provider, address, options)
    SELECT id, 'webhook', %s, jsonb_build_object('secret', %s::text) FROM people
    WHERE place %% 100 = 0
"""
_POSTS = """
    INSERT INTO fanline.posts (id, author_id, body)
    SELECT nextval('fanline.post_ids'), (SELECT id FROM people WHERE place = drawn),
           'A post of about the usual length, which nobody will ever read.'
    FROM unnest(%b::integer[]) drawn RETURNING id, author_id
"""
_POST_AND_EVENT = f"""
    WITH post AS ({_POSTS}), event AS (
        INSERT INTO fanline.outbox (event_type, payload)
        SELECT 'post.created', json_build_object('post_id', id::text, 'author_id', author_id::text)
        FROM post
    )
    SELECT id FROM post
"""
_ENTRIES = """
    SELECT author_id, id FROM fanline.posts
    UNION ALL
    SELECT follower_id, id FROM fanline.posts JOIN fanline.follows ON followee_id = author_id
"""
_PUSHES = """
    SELECT post.id, device.id, author_id FROM fanline.posts post
    JOIN fanline.follows ON followee_id = author_id
    JOIN fanline.devices device ON user_id = follower_id
"""
_COUNTS = f"""
    SELECT author_id, count(*), coalesce(min(pushes), 0) FROM fanline.posts
    LEFT JOIN (SELECT author_id, count(*) AS pushes FROM ({_PUSHES}) push GROUP BY 1) pushed
    USING (author_id) GROUP BY 1
"""
# What must be there, and what is.
_EFFECTS = {
    "timeline rows": (_ENTRIES, "TABLE fanline.timeline_entries"),
    "deliveries": (
        _PUSHES,
        "SELECT post_id, device_id, author_id FROM fanline.push_deliveries WHERE state = 'sent'",
    ),
    "authors' totals": (
        _COUNTS,
        "SELECT author_id, posts, pushes FROM fanline.author_totals WHERE posts + pushes > 0",
    ),
    "authors' hours": (
        _COUNTS,
        "SELECT author_id, sum(posts), sum(pushes) FROM fanline.author_hours GROUP BY 1",
    ),
}
_DIFFERENT = """
    SELECT count(*) FROM (({0}) EXCEPT ALL ({1})) missing
    FULL JOIN (({1}) EXCEPT ALL ({0})) extra ON false
"""
_LAST_COMMIT = """
    SELECT extract(epoch FROM max(pg_xact_commit_timestamp(xmin)))::float FROM (
        SELECT xmin FROM fanline.timeline_entries
        UNION ALL SELECT xmin FROM fanline.push_deliveries
        UNION ALL SELECT xmin FROM fanline.hourly_totals) effects
"""
_LATENCIES = """
    SELECT array_agg(1000 * extract(epoch FROM pg_xact_commit_timestamp(entry.xmin)
                                               - pg_xact_commit_timestamp(post.xmin))::float
                     ORDER BY id)
    FROM fanline.posts post
    JOIN fanline.timeline_entries entry ON (user_id, post_id) = (author_id, id)
    WHERE id = ANY(%s)
"""


async def pipeline(run: Run, posts: int) -> Measured:
    """Timed from the commit that fills the outbox to the last commit of any consumer."""
    authors = await warm_up(run, posts)
    async with run.db.transaction():
        await emit_many_async(run.db, "post.created", await _store(run.db, authors))
        expected = await _expected(run)
        cpu = run.cpu_seconds()
    began = time.time()
    await run.wake_relay(run.db)
    await _until_done(run, *expected)
    cpu = run.cpu_seconds() - cpu
    seconds = await run.value(_LAST_COMMIT) - began
    await _verify(run)
    return Measured({"pipeline": posts / seconds}, per_thousand(cpu, posts), run.peak_megabytes())


async def latency(run: Run, posts: int) -> Measured:
    """Only fanline is also written to from SQL: a rival's writer wakes its relay either way."""
    ways = {"latency": post_with_emit}
    if run.contender.name == "fanline":
        ways["latency_sql"] = _post_from_sql
    authors = await warm_up(run, _SETTLING_POSTS + posts)
    cpu = run.cpu_seconds()
    written = {name: await _at_a_steady_rate(run, write, authors) for name, write in ways.items()}
    cpu = run.cpu_seconds() - cpu
    figures = {}
    for name, ids in written.items():
        ms = await latencies(run, ids[_SETTLING_POSTS:])
        figures |= {f"{name}_p50": median(ms), f"{name}_p99": quantiles(ms, n=100)[-1]}
    return Measured(figures, per_thousand(cpu, len(ways) * len(authors)))


async def post_with_emit(run: Run, db: database.Connection, author: int) -> int:
    async with db.transaction():
        [data] = await _store(db, [author])
        await emit_async(db, "post.created", data)
    await run.wake_relay(db)
    return int(data["post_id"])


async def latencies(run: Run, ids: list[int]) -> list[float]:
    """Waits for every effect and checks it. Returns these posts' ms to their timeline rows."""
    await _until_done(run, *await _expected(run))
    await _verify(run)
    return list(await run.value(_LATENCIES, ids))


async def _post_from_sql(_: Run, db: database.Connection, author: int) -> int:
    [(post,)] = await fetch(db, _POST_AND_EVENT, [[author]])
    return int(post)


async def _store(db: database.Connection, authors: list[int]) -> list[dict[str, str]]:
    """Returns the data of each post's event."""
    rows = await fetch(db, _POSTS, [authors])
    return [{"post_id": str(post), "author_id": str(author)} for post, author in rows]


async def _at_a_steady_rate(
    run: Run, write: Callable[[Run, database.Connection, int], Awaitable[int]], authors: list[int]
) -> list[int]:
    """Each post is written when its time comes, whatever has become of the earlier ones."""
    async with database.pool(run.settings, size=8) as pool, task_group() as writing:

        async def post(author: int) -> int:
            async with pool.connection() as db:
                return await write(run, db, author)

        began, tasks = time.monotonic(), []
        for number, author in enumerate(authors):
            await asyncio.sleep(began + number / POSTS_PER_SECOND - time.monotonic())
            tasks.append(writing.create_task(post(author)))
    return [task.result() for task in tasks]


async def warm_up(run: Run, posts: int) -> list[int]:
    """Starts the contender and sees some posts through. Returns the authors of the others."""
    await run.db.execute(_DEVICES, [run.webhook.url, _SECRET])
    await run.db.execute("VACUUM ANALYZE fanline.devices")
    people = await run.value("SELECT count(*) FROM people")
    authors = random.Random(1).choices(range(people), k=_WARM_UP_POSTS + posts)
    await run.db.execute(_POST_AND_EVENT, [authors[:_WARM_UP_POSTS]])
    await run.start_relay()
    run.start_workers()
    await _until_done(run, *await _expected(run))
    await run.until_quiet()
    return authors[_WARM_UP_POSTS:]


async def _expected(run: Run) -> tuple[int, int]:
    """The timeline rows, and the posts and pushes to be counted."""
    entries = await run.value(f"SELECT count(*) FROM ({_ENTRIES}) entry")
    pushes = await run.value(f"SELECT count(*) FROM ({_PUSHES}) push")
    return entries, pushes + await run.value("SELECT count(*) FROM fanline.posts")


async def _until_done(run: Run, entries: int, counts: int) -> None:
    """Counting the rows would slow the contender, so that waits until the table is large enough."""
    await run.until("Counts", "SELECT sum(posts + pushes) FROM fanline.hourly_totals", counts)
    pages = "SELECT pg_relation_size('fanline.timeline_entries') / 8192"
    await run.until("Timeline pages", pages, entries // _ENTRIES_PER_PAGE)
    await run.until("Timeline rows", "SELECT count(*) FROM fanline.timeline_entries", entries, 0.3)


async def _verify(run: Run) -> None:
    for name, queries in _EFFECTS.items():
        await run.require_none(f"{name} are wrong", _DIFFERENT.format(*queries))
    due = await (await run.db.execute(_PUSHES)).fetchall()
    try:
        pushes = [
            Webhook(_SECRET).verify(body, {k.decode(): v.decode() for k, v in headers.items()})
            for headers, body in run.webhook.requests
        ]
    except WebhookVerificationError as error:
        raise Disqualified(f"a push is not signed: {error}") from error
    sent = [
        (int(push["post_id"]), int(push["device_id"]), int(push["author_id"])) for push in pushes
    ]
    if sorted(sent) != sorted(due):
        raise Disqualified(f"the {len(sent):,} pushes are not the {len(due):,} that were due")
