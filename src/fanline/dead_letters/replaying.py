"""Replays letters: events through the outbox, and then foreign messages to their queues."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial

import psycopg

from fanline.amqp.connection import connected
from fanline.amqp.publisher import Publisher
from fanline.dead_letters.archiver import archive_quietly, archiving
from fanline.dead_letters.browse import GIVE_NEW_ID, count
from fanline.dead_letters.queues import require_foreign
from fanline.dead_letters.replay_run import Fate, Outcome, Replay, ReplayOptions, Run
from fanline.dead_letters.returning import Returning
from fanline.dead_letters.selection import Selection, by_size, pinned, scan
from fanline.lifecycle import in_background
from fanline.pacing import Pacer
from fanline.postgres import database
from fanline.postgres.queries import fetch_by_index
from fanline.settings import Settings
from fanline.store import crash_marks, workers
from fanline.store import dead_letters as store
from fanline.store.dead_letter_actions import Action
from fanline.text import one_line
from fanline.topology import identity
from fanline.topology.layout import Layout

_SUBSCRIBERS = """
    fanline.subscriptions wanted JOIN fanline.consumers ON name = wanted.consumer
    WHERE retired_at IS NULL
"""
_CANDIDATE = f"""id, data_bytes, consumer, event_type, CASE
    WHEN flaw IS NOT NULL OR data_bytes IS NULL
        THEN 'The body is no usable envelope. Mend it with `fanline dlq edit`.'
    WHEN {store.NEEDS_NEW_ID} THEN '{GIVE_NEW_ID}' END"""
# A letter that names no consumer went to all that subscribe, and each of them may fail.
# One that was purged has no fate.
_FATES = f"""
    SELECT id, fate FROM unnest(%(sent)b::bigint[]) AS id LEFT JOIN LATERAL (
        SELECT CASE
            WHEN (SELECT NOT discarded FROM {store.INBOX_ROW}) THEN 'done'
            WHEN state <> 'replayed' OR replay_id <> %(action)s THEN 'died'
            WHEN consumer IS NOT NULL THEN 'waiting'
            WHEN (SELECT count(*) > 0 FROM fanline.dead_letters WHERE event_id = letter.event_id
                  AND event_type = letter.event_type
                  AND state = 'open' AND opened_at > letter.resolved_at) THEN 'died'
            WHEN (SELECT count(*) = 0 FROM {_SUBSCRIBERS} AND event_type = letter.event_type
                  AND broadcast AND (SELECT true FROM fanline.inbox
                       WHERE consumer = name AND event_id = letter.event_id) IS NULL) THEN 'done'
            ELSE 'waiting'
        END AS fate
        FROM fanline.dead_letters letter WHERE letter.id = id.id OFFSET 0
    ) found ON true
    WHERE fate IS DISTINCT FROM 'waiting'
"""
_RECIPIENTS = f"""
    SELECT name, paused_at IS NOT NULL OR (shed_until > now()) IS TRUE,
           breaker_open_until IS NOT NULL,
           EXISTS (SELECT FROM fanline.workers WHERE consumer = name AND {workers.LIVE})
    FROM fanline.consumers WHERE name IN (
        SELECT name FROM fanline.dead_letters letter, {_SUBSCRIBERS}
          AND letter.id = ANY(%b::bigint[]) AND wanted.event_type = letter.event_type
          AND coalesce(letter.consumer, name) = name)
    ORDER BY name
"""
_RELAY_IS_IDLE = """
    SELECT WHERE NOT EXISTS (
        SELECT FROM fanline.event_log WHERE published_at > now() - interval '2 seconds')
    AND EXISTS (SELECT FROM fanline.outbox WHERE available_at < now() - interval '2 seconds')
"""
_ORIGINS = "SELECT archived_from, count(*) FROM {letters} AND wire IS NOT NULL GROUP BY 1"
_USUAL = ReplayOptions()


async def replay(
    settings: Settings,
    selection: Selection,
    options: ReplayOptions = _USUAL,
    *,
    actor: str,
    progress: Callable[[Replay], object] = lambda so_far: None,
    cancel: asyncio.Event | None = None,
) -> Replay:
    """Sends the open letters among these to their own consumer again, with fresh attempts.

    Setting `cancel` ends it after the batch in hand. What it has queued stays queued.
    """
    async with database.connection(settings) as db:
        selection = await pinned(db, replace(selection, state="open"))
        result = Replay(selected=await count(db, selection))
        action = Action("replay", str(selection), selection.as_of, actor=actor, note=options.note)
        origins = _ORIGINS.format(letters=selection.bulk_sql)
        foreign = dict(await store.fetch(db, origins, selection.parameters))
        has_events = result.selected > sum(foreign.values())
        watching = options.wait and not options.dry_run and has_events
        run = _Resending(
            db, action, options, result, Pacer(options.rate, cancel), progress, watching
        )
        async with in_background(*([archive_quietly(settings)] if watching else [])):
            outcome = await run.send_all(selection)
        if foreign and outcome in ("finished", "queued", "dry-run"):
            outcome = await _return(settings, run, selection, [name for name in foreign if name])
    result.outcome = outcome
    result.verdict, result.summary = result.judged(), result.tally()
    progress(result)
    return result


async def _return(
    settings: Settings, run: Run, selection: Selection, origins: list[str]
) -> Outcome:
    """Goes on from `run` with the foreign letters, which have a trial of their own."""
    db, options, layout = run.db, run.options, Layout(settings.prefix)
    watching, pacer = (
        options.wait and not options.dry_run,
        Pacer[int](options.rate, run.pacer.cancel),
    )
    async with connected(settings) as broker, Publisher(settings) as publisher:
        await identity.check(db, broker, layout)
        if options.to is not None:
            await require_foreign(broker, layout, options.to)
        shared = db, run.action, options, run.result, pacer, run.progress, watching
        async with archiving(settings, origins if watching else []):
            return await Returning(*shared, layout, broker, publisher, origins).send_all(selection)


class _Resending(Run):
    async def _replayable(self, selection: Selection, where: str) -> AsyncIterator[list[int]]:
        async for rows in scan(self.db, selection, _CANDIDATE, f"wire IS NULL AND {where}"):
            wanted = await store.fetch(self.db, f"SELECT name, event_type FROM {_SUBSCRIBERS}")
            subscribed = {*wanted, *((None, event_type) for _, event_type in wanted)}
            sizes = []
            for letter_id, size, consumer, event_type, unusable in rows:
                if unusable or (consumer, event_type) not in subscribed:
                    self.result.skip(letter_id, unusable or _unsubscribed(consumer, event_type))
                else:
                    sizes.append((letter_id, size))
            for batch in by_size(sizes):
                yield batch

    async def _send(self, ids: list[int]) -> None:
        def refused(letter_id: int, error: psycopg.Error) -> None:
            cause = one_line(error.diag.message_primary)
            self.result.skip(letter_id, f"The outbox refused it: {cause}. Edit it first.")

        await crash_marks.clear_letters(self.db, ids)
        ids = await store.in_parts(partial(store.replay, self.db, self.action), ids, refused)
        self._await_fate(ids)
        self.result.replayed += len(ids)

    async def _fates(self) -> dict[int, Fate]:
        values = {"sent": list(self.pacer.unsettled), "action": await self.action.id(self.db)}
        return dict(await fetch_by_index(self.db, _FATES, values))

    async def _obstacle(self) -> str | None:
        recipients = await store.fetch(self.db, _RECIPIENTS, [list(self.pacer.unsettled)])
        for name, paused, breaker_open, has_worker in recipients:
            if not has_worker:
                return f"No worker of {name} is running (`fanline consume {name}`)."
            if paused:
                return f"The consumer {name} is paused (`fanline consumers list`)."
            if breaker_open:
                return f"The breaker of {name} is open (`fanline status`)."
        if await store.fetch(self.db, _RELAY_IS_IDLE):
            return "No relay is publishing (`fanline relay`)."
        return None


def _unsubscribed(consumer: str | None, event_type: str) -> str:
    who = f"consumer {consumer}" if consumer else "consumer"
    remedy = "Add it to FANLINE_APP and run `fanline topology declare`."
    return f"No {who} subscribes to {event_type}. {remedy}"
