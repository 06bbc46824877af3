"""What PostgreSQL knows of the sources that are read, and of the services that subscribe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from psycopg.rows import class_row

from fanline.postgres.database import Connection
from fanline.postgres.queries import BY_INDEX
from fanline.store import processes
from fanline.store.parcels import EXACT_ROWS

SILENT_SECONDS = 20
"""Four receipts in a row would have been missed."""
_LATELY = f"now() - interval '{SILENT_SECONDS} seconds'"

_SOURCES = f"""
    SELECT CASE WHEN is_exchange THEN substr(label, 10) ELSE label END AS name,
           CASE WHEN is_exchange THEN 'exchange' ELSE 'service' END AS kind,
           CASE WHEN problem IS NOT NULL THEN 'failing'
                WHEN heard_at > {_LATELY} THEN 'connected'
                WHEN heard_at IS NULL AND since > {_LATELY} THEN 'connecting'
                WHEN asked_at > {_LATELY} THEN 'silent' ELSE 'unasked' END AS state,
           problem, heard_at, coalesce(heard_at, since) AS silent_since, event_types,
           ARRAY(SELECT unnest(event_types) EXCEPT SELECT unnest(seen_types || refused) ORDER BY 1)
               AS unseen_types,
           ARRAY(SELECT unnest(event_types) INTERSECT SELECT unnest(refused) ORDER BY 1)
               AS refused_types,
           events, stored_at, waiting,
           (SELECT count(*) FROM fanline.history_requests WHERE source = label) AS history_requests
    FROM fanline.sources, starts_with(label, 'exchange ') AS is_exchange, LATERAL (
        SELECT array_agg(DISTINCT plain_type) AS event_types
        FROM fanline.sourced_subscriptions() own WHERE own.label = sources.label) wanted
    WHERE event_types IS NOT NULL ORDER BY 1, 2
"""
_TYPES = "SELECT event_type FROM fanline.subscriber_types WHERE subscriber = name"
_SUBSCRIBERS = f"""
    SELECT name, CASE WHEN heard_at > {_LATELY} THEN 'connected' ELSE 'silent' END AS state,
           heard_at, ARRAY({_TYPES} AND flowing ORDER BY 1) AS event_types,
           ARRAY({_TYPES} AND NOT flowing ORDER BY 1) AS refused_types,
           events_out + unsent AS waiting, unsent = {EXACT_ROWS} AS waiting_is_more,
           extract(epoch FROM now() - fanline.oldest_unstored(name))::float AS behind_seconds
    FROM fanline.subscribers, LATERAL (
        SELECT count(*) AS unsent FROM (
            SELECT FROM fanline.unsent WHERE subscriber = name LIMIT {EXACT_ROWS}) counted) capped
    WHERE removed_at IS NULL ORDER BY name
"""
# An event is seldom in the log for long before it is in a parcel, so that search is short.
_WHEREABOUTS = """
    SELECT DISTINCT ON (event_id, name) event_id, name AS service, cut_at AS at,
           CASE WHEN cut_at <= stored_until THEN 'stored' WHEN cut_at IS NOT NULL THEN 'sent'
                WHEN NOT flowing THEN 'removed' WHEN is_owed THEN 'waiting'
                ELSE 'unknown' END AS state
    FROM fanline.event_log log CROSS JOIN fanline.subscribers
    LEFT JOIN fanline.subscriber_types wanted
        ON subscriber = name AND wanted.event_type = log.event_type
    CROSS JOIN LATERAL (
        SELECT published_at >= fill_from OR EXISTS (
            SELECT FROM fanline.unsent WHERE subscriber = name AND is_normal IN (true, false)
            AND (unsent.published_at, unsent.id) = (log.published_at, log.id)) AS is_owed) owed
    LEFT JOIN LATERAL (
        SELECT cut_at FROM fanline.parcels
        WHERE subscriber = name AND cut_at >= published_at AND log.id = ANY (ids)
          AND (is_owed IS NOT TRUE OR NOT flowing)
        ORDER BY cut_at LIMIT 1) parcel ON true
    WHERE event_id = ANY(%s::text[]) AND target IS NULL
      AND (cut_at IS NOT NULL OR flowing AND published_at >= since
           OR is_owed AND published_at <= removed_at)
    ORDER BY event_id, name, cut_at
"""


@dataclass(frozen=True)
class SourceStatus:
    name: str
    kind: Literal["service", "exchange"]
    state: Literal["connected", "connecting", "silent", "failing", "unasked"]
    """A `silent` one does not answer. One that is `unasked` is unknown, since no relay runs."""
    problem: str | None
    """Why it is `failing`."""
    heard_at: datetime | None
    silent_since: datetime
    event_types: list[str]
    unseen_types: list[str]
    """No event of these has come yet, which may mean that they are misspelt."""
    refused_types: list[str]
    """The service does not let these leave."""
    events: int
    stored_at: datetime | None
    waiting: int | None
    """The events that the service had yet to see confirmed, at its last answer."""
    history_requests: int

    @property
    def remark(self) -> str:
        """What is wrong or worth knowing, and what to do. It is empty if there is nothing."""
        match self.state:
            case "failing":
                return str(self.problem)
            case "unasked":
                return "No relay reads it. Start `fanline relay`."
            case "silent" | "connecting":
                return (
                    f"It has {'stopped answering' if self.heard_at else 'never answered'}. Check "
                    f"that a relay with FANLINE_NAMESPACE={self.name} runs on this virtual host."
                )
        if self.refused_types:
            return (
                f"It refuses {', '.join(self.refused_types)}. Ask for them in its FANLINE_EXPORTS."
            )
        if self.history_requests:
            return "It has yet to answer a rewind's request for history."
        return f"Not seen yet: {', '.join(self.unseen_types)}." if self.unseen_types else ""


@dataclass(frozen=True)
class SubscriberStatus:
    name: str
    state: Literal["connected", "silent", "unheard"]
    """One that is `unheard` is unknown, since no relay runs here to take its receipts."""
    heard_at: datetime
    event_types: list[str]
    refused_types: list[str]
    waiting: int
    """Published events that it has not confirmed. It confirms every two seconds."""
    waiting_is_more: bool
    """The count was cut off."""
    behind_seconds: float | None
    """The age of the oldest of them. The log is kept from there on."""

    @property
    def remark(self) -> str:
        if self.state == "unheard":
            return "No relay runs here, so nothing can be heard of it. Start `fanline relay`."
        if self.state == "silent":
            return (
                "It sends no receipts, and the log is kept for it. Start its relay, or if it is "
                f"gone for good, run `fanline services remove {self.name}`."
            )
        if self.refused_types:
            return f"FANLINE_EXPORTS keeps {', '.join(self.refused_types)} from it."
        return ""


@dataclass(frozen=True)
class Services:
    sources: list[SourceStatus]
    subscribers: list[SubscriberStatus]

    @property
    def remarks(self) -> list[tuple[str, str]]:
        """Each with the name that it is about."""
        every = [(s.name, s.remark) for s in self.sources]
        every += [(s.name, s.remark) for s in self.subscribers]
        return [(name, remark) for name, remark in every if remark]


@dataclass(frozen=True)
class Whereabouts:
    event_id: str
    service: str
    state: Literal["waiting", "sent", "stored", "removed", "unknown"]
    """It is `unknown` once the record of its sending is past the retention."""
    at: datetime | None
    """When it was sent."""


async def read_services(db: Connection) -> Services:
    sources = await db.cursor(row_factory=class_row(SourceStatus)).execute(_SOURCES)
    subscribers = db.cursor(row_factory=class_row(SubscriberStatus))
    await subscribers.execute(_SUBSCRIBERS, prepare=False)
    found = await subscribers.fetchall()
    if any(each.state == "silent" for each in found):
        relays = (await processes.seen(db)).get("relay", processes.Presence())
        found = [_as_far_as_heard(each, relays) for each in found]
    return Services(await sources.fetchall(), found)


def _as_far_as_heard(each: SubscriberStatus, relays: processes.Presence) -> SubscriberStatus:
    """A relay that died counts as running for a while, so it must have outlived the receipts."""
    missed_at = each.heard_at + timedelta(seconds=SILENT_SECONDS / 2)
    has_listened = relays.running and relays.seen_at and relays.seen_at > missed_at
    return each if each.state == "connected" or has_listened else replace(each, state="unheard")


async def whereabouts(db: Connection, event_ids: Sequence[str]) -> list[Whereabouts]:
    """For each of these in the log, and each service that has it, or is or was owed it."""
    async with db.transaction(force_rollback=True):
        await db.execute(BY_INDEX, prepare=False)
        cursor = db.cursor(row_factory=class_row(Whereabouts))
        await cursor.execute(_WHEREABOUTS, [list(event_ids)], prepare=False)
        return await cursor.fetchall()
