"""Imports into a real database."""

import asyncio
import gzip
import os
import threading
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest

from fanline.producers.imports import ImportStopped, import_file, loader, reader

SECRET = "whsec_" + "QUJD" * 8


def counts(summary):
    parts = (summary.imported, summary.duplicates, summary.self_follows, summary.rejected)
    assert summary.rows == sum(parts)
    return parts


async def rows(db, query):
    return sorted(await (await db.execute(query)).fetchall())


async def test_every_row_is_accounted_for_and_a_repeat_adds_nothing(db, saved):
    file = saved("follower_id,followee_id\n1,2\n3,2\n2,1\n1,2\n4,\n")

    first, second = await import_file(db, "follows", file), await import_file(db, "follows", file)

    assert (counts(first), counts(second)) == ((3, 1, 0, 1), (0, 4, 0, 1))
    assert first.rejections == second.rejections == [(6, "followee_id is missing")]
    stored = await rows(db, "SELECT follower_id, followee_id FROM fanline.follows")
    assert stored == [(1, 2), (2, 1), (3, 2)]


async def test_rejections_by_the_database_keep_their_lines_across_batches(db, saved, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_ROWS", 4)
    await import_file(db, "blocks", saved("blocker,blocked\n9,1\n"))
    file = saved(f"# edges\n1 2\n5 5\n1 9\nx 1\n\n1 2\n0 {2**63 - 1}\n9 1\n")
    logged, progress = [], []

    summary = await import_file(
        db,
        "follows",
        file,
        on_rejections=logged.extend,
        on_progress=lambda *report: progress.append(report),
    )

    assert counts(summary) == (2, 1, 1, 3)
    assert [(line, "blocks" in reason) for line, reason in logged] == [
        (4, True),
        (5, False),
        (9, True),
    ]
    assert (progress[0][0], progress[-1]) == (4, (7, 7))


async def test_posts_keep_their_ids_times_and_text_and_send_no_push(db, saved):
    await import_file(db, "follows", saved("1,2\n"))
    file = saved(
        'Text;User;ID;Date\n"a;\n\\N ""b""";2;10;31.01.2024 09:30\n'
        f"{'x' * 10_001};2;11;\nother;2;10;\n"
    )

    summary = await import_file(db, "posts", file)

    assert counts(summary) == (1, 0, 0, 2)
    assert [line for line, _ in summary.rejections] == [4, 5]
    assert await rows(db, "SELECT id, author_id, body, created_at FROM fanline.posts") == [
        (10, 2, 'a;\n\\N "b"', datetime(2024, 1, 31, 9, 30, tzinfo=UTC))
    ]
    assert (1, 10) in await rows(db, "SELECT user_id, post_id FROM fanline.timeline_entries")
    assert await rows(db, "SELECT 1 FROM fanline.outbox") == []


async def test_mutes_and_users(db, saved):
    mutes = await import_file(db, "mutes", saved("muted,muter\n2,1\n2,1\n3,3\n"))
    users = await import_file(
        db, "users", saved("User ID,Verified,Push\n1,YES,\n2,0,f\n3,maybe,\n")
    )

    assert (counts(mutes), counts(users)) == ((1, 1, 0, 1), (2, 0, 0, 1))
    assert await rows(db, "SELECT muter_id, muted_id FROM fanline.mutes") == [(1, 2)]
    assert await rows(db, "SELECT id, verified, push FROM fanline.users") == [
        (1, True, True),
        (2, False, False),
    ]


async def test_devices_are_checked_like_registered_ones(db, saved, monkeypatch):
    monkeypatch.setenv("FANLINE_PUSH_ALLOW_HOSTS", "127.0.0.1:9")
    file = saved(
        "user_id,provider,address,secret,options\n"
        f"1,Webhook,http://127.0.0.1:9/hook,{SECRET},\n"
        f'2,apns,{"AB" * 32},,"{{""environment"": ""sandbox""}}"\n'
        "3,webhook,http://127.0.0.1:9/hook,hunter2,\n"
        "4,webhook,http://127.0.0.1:10/hook,,\n"
        "5,pigeon,loft,,\n"
        "6,fcm,abc,,[1]\n"
    )

    first, second = await import_file(db, "devices", file), await import_file(db, "devices", file)

    assert (counts(first), counts(second)) == ((2, 0, 0, 4), (0, 2, 0, 4))
    assert "hunter2" not in str(first)
    assert await rows(db, "SELECT user_id, provider, address, options FROM fanline.devices") == [
        (1, "webhook", "http://127.0.0.1:9/hook", {"secret": SECRET}),
        (2, "apns", "ab" * 32, {"environment": "sandbox"}),
    ]


def test_a_token_column_is_the_address_where_no_other_is(read):
    assert read("user,provider,token\n1,fcm,abc\n", "devices").rows[0][:3] == (1, "fcm", "abc")


async def test_a_truncated_gzip_says_what_was_imported_and_can_be_repeated(db, saved, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_ROWS", 1000)
    whole = gzip.compress("".join(f"{n},{n + 1},{'x' * 50}\n" for n in range(3000)).encode())

    with pytest.raises(ImportStopped, match=r"(?s)truncated.*Repeating the import is safe") as stop:
        await import_file(db, "follows", saved(whole[:-100]))

    kept = stop.value.summary.imported
    assert kept and f"{kept:,} were imported" in str(stop.value)
    assert await rows(db, "SELECT count(*) FROM fanline.follows") == [(kept,)]
    assert await rows(db, "SELECT sum(followers) FROM fanline.follower_counts") == [(kept,)]
    assert counts(await import_file(db, "follows", saved(whole))) == (3000 - kept, kept, 0, 0)


@pytest.mark.parametrize("most_uncounted", [10, 1000])
async def test_counts_are_exact_after_a_killed_import_and_changes_meanwhile(
    db, saved, monkeypatch, most_uncounted
):
    monkeypatch.setattr(reader, "BATCH_ROWS", 7)
    monkeypatch.setattr(loader, "_MOST_UNCOUNTED", most_uncounted)
    file = saved("".join(f"{100 + n} {n % 20}\n" for n in range(60)))

    def interrupt(done, _total):
        if done > 30:
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await import_file(db, "follows", file, on_progress=interrupt)
    assert await rows(db, "SELECT FROM fanline.uncounted_follows")
    await db.execute("SELECT fanline.erase_user(10), fanline.unfollow(131, 11)")
    await db.execute("SELECT fanline.erase_counts('{10}')")  # As the analytics consumer would.
    await import_file(db, "users", saved("id\n1\n"))

    true = await rows(db, "SELECT followee_id, count(*) FROM fanline.follows GROUP BY 1")
    assert await rows(db, "TABLE fanline.follower_counts") == true
    gained = await rows(db, "SELECT author_id, follows_gained FROM fanline.author_totals")
    assert gained == [(user, count + (user == 11)) for user, count in true]


async def test_a_pipe_is_imported_as_it_flows(db, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_ROWS", 1000)
    os.mkfifo(pipe := tmp_path / "pipe")
    committed = threading.Event()

    def feed():
        with pipe.open("w") as writer:
            writer.writelines(f"{n},{n + 1}\n" for n in range(1500))
            writer.flush()
            return committed.wait(60)

    summary, seen_before_the_end = await asyncio.gather(
        import_file(db, "mutes", pipe, on_progress=lambda *_: committed.set()),
        asyncio.to_thread(feed),
    )
    assert (summary.imported, seen_before_the_end) == (1500, True)


@pytest.mark.parametrize("kind", ["follows", "posts"])
async def test_a_large_import_leaves_statistics_and_no_staging_table(db, saved, monkeypatch, kind):
    monkeypatch.setattr(loader, "_LARGE_IMPORT", 2)

    await import_file(db, kind, saved("id,user,body,follower\n1,2,a,3\n4,5,b,6\n"))

    statistics = f"SELECT reltuples FROM pg_class WHERE oid = 'fanline.{kind}'::regclass"
    assert await rows(db, statistics) == [(2,)]
    assert await rows(db, "SELECT to_regclass('pg_temp.import_staging')") == [(None,)]


@pytest.mark.parametrize("deadlocks", [4, 5])
async def test_a_batch_is_tried_five_times_at_a_deadlock(db, saved, deadlocks):
    await db.execute(f"""
        CREATE SEQUENCE tries;
        CREATE FUNCTION deadlock() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('tries') <= {deadlocks} THEN RAISE deadlock_detected; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER deadlock BEFORE INSERT ON fanline.mutes EXECUTE FUNCTION deadlock()
    """)
    with pytest.raises(ImportStopped, match="deadlock") if deadlocks == 5 else nullcontext():
        await import_file(db, "mutes", saved("1,2\n"))
    assert await rows(db, "SELECT count(*) FROM fanline.mutes") == [(5 - deadlocks,)]


async def test_a_lost_connection_says_what_was_imported(db, pool, saved):
    async with pool.connection() as other:
        await other.execute("SELECT pg_terminate_backend(%s, 30000)", [db.info.backend_pid])

    with pytest.raises(ImportStopped, match=r"(?s)went away.*Nothing was imported"):
        await import_file(db, "follows", saved("1,2\n"))
