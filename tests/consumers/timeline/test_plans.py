"""A connection keeps its plans, so those made for empty tables must serve full ones too."""

import pytest

from fanline.consumers.timeline.trim import trim_step

_ROWS_READ = """
    SELECT relname, pg_stat_get_xact_tuples_returned(oid) FROM pg_class
    WHERE relnamespace = 'fanline'::regnamespace AND relkind IN ('r', 'i')
"""
# Blocks show what rows do not: a walk through a whole index to find one entry.
_BLOCKS_READ = _ROWS_READ.replace("tuples_returned", "blocks_fetched")
_CROWD = """
    INSERT INTO fanline.users (id) SELECT n FROM crowd;
    INSERT INTO fanline.posts (id, author_id, body, pulled) SELECT n, n, '', n % 2 = 0 FROM crowd;
    INSERT INTO fanline.follows SELECT n, n + 1 FROM crowd;
    INSERT INTO fanline.follower_counts SELECT n + 1, 1 FROM crowd;
    INSERT INTO fanline.blocks SELECT n, n + 2 FROM crowd;
    INSERT INTO fanline.mutes SELECT n, n + 3 FROM crowd;
    INSERT INTO fanline.timeline_entries SELECT n, n FROM crowd;
    INSERT INTO fanline.timeline_floors SELECT n, 0 FROM crowd;
""".replace("crowd", "generate_series(1000, 41000) n")


async def live_a_little(feeds, reader, author):
    await feeds.call("follow", reader, author)
    post = await feeds.post(author, idempotency_key="k")
    await feeds.post(author, idempotency_key="k")
    await feeds.drain()
    assert await feeds.timeline(reader) == [post]
    await feeds.call("timeline_chunk", post, -1)
    await trim_step(feeds.db, entries=1)
    await feeds.call("delete_post", post)
    for change in ("mute", "unmute", "block", "unblock", "unfollow"):
        await feeds.call(change, reader, author)
    await feeds.drain()


@pytest.mark.parametrize("analysed", [False, True])
async def test_no_everyday_statement_scans_a_table_that_has_grown(feeds, analysed):
    if analysed:
        await feeds.rows("VACUUM ANALYZE")
    # One transaction keeps autovacuum from mending the plans, and the counters from being flushed.
    async with feeds.db.transaction():
        for reader in range(0, 20, 2):
            await live_a_little(feeds, reader, reader + 1)
        await feeds.rows(_CROWD)
        before = [dict(await feeds.rows(query)) for query in (_ROWS_READ, _BLOCKS_READ)]
        await live_a_little(feeds, 100, 101)
        for query, earlier in zip((_ROWS_READ, _BLOCKS_READ), before, strict=True):
            grown = {name: read - earlier[name] for name, read in await feeds.rows(query)}
            scanned = {name: read for name, read in grown.items() if read > 120}
            assert not scanned, str(scanned)
