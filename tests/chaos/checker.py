"""Compares the effects with the run's own record. It trusts neither the inbox nor the event log."""

from collections import Counter
from dataclasses import dataclass

from tests.chaos.app import MAIL_FILE
from tests.chaos.traffic import AUTHOR, FOLLOWER

_POSTS_COUNTED = "SELECT posts FROM fanline.author_totals WHERE author_id = %s"


@dataclass(frozen=True)
class Verdict:
    lost: int = 0
    doubled: int = 0
    wrongly_dead: int = 0
    uncommitted: int = 0
    """Effects of an event that was rolled back or never written."""
    external_repeats: int = 0
    """Allowed: an external effect happens at least once."""

    @property
    def passed(self):
        return not (self.lost or self.doubled or self.wrongly_dead or self.uncommitted)


def compare(expected, poison, effects, dead):
    """For one consumer: (lost, repeats, wrongly dead, uncommitted)."""
    done = Counter(effects)
    return (
        len(expected - poison - done.keys() - dead) + len((expected & poison) - dead),
        done.total() - len(done),
        len(dead - poison),
        len(done.keys() - (expected - poison)),
    )


async def check(stage, record):
    pipeline = stage.pipeline

    async def column(query, *parameters):
        return [row[0] for row in await pipeline.rows(query, parameters)]

    async def dead(consumer):
        query = "SELECT event_id FROM fanline.dead_letters WHERE consumer = %s"
        return set(await column(query, consumer))

    poison = {event_id for event_id, kind in record.kinds.items() if kind == "poison"}
    children = {f"{event_id}+" for event_id, kind in record.kinds.items() if kind == "parent"}
    mail = pipeline.directory / MAIL_FILE
    booked = await column("SELECT event_id FROM effects")
    mailed = mail.read_text().split() if mail.exists() else []
    fanned_out = await column(
        "SELECT post_id FROM fanline.timeline_entries WHERE user_id = %s", FOLLOWER
    )
    ledger = compare(record.kinds.keys() | children, poison, booked, await dead("ledger"))
    mailer = compare(record.shipped, poison, mailed, await dead("mailer"))
    timeline = compare(record.posts, set(), fanned_out, await dead("timeline"))
    # Billing has no poison, so its dead letters are counted with the others'.
    billing_dead = await dead("billing")
    charged, receipted, reserved = [
        compare(record.billed[each.event_type] - billing_dead, set(), await each.served(), set())
        for each in (stage.payments, stage.mail, stage.stock)
    ]
    counted = sum(await column(_POSTS_COUNTED, AUTHOR)) - len(record.posts)
    others_dead = await column(
        "SELECT id FROM fanline.dead_letters "
        "WHERE coalesce(consumer, '') NOT IN ('ledger', 'mailer', 'timeline')"
    )
    parts = (ledger, mailer, timeline, charged, receipted, reserved)
    lost, repeats, wrongly_dead, uncommitted = map(sum, zip(*parts, strict=True))
    external_repeats = mailer[1] + charged[1] + receipted[1]
    return Verdict(
        lost=lost + max(-counted, 0),
        doubled=repeats - external_repeats + max(counted, 0),
        wrongly_dead=wrongly_dead + len(others_dead),
        uncommitted=uncommitted,
        external_repeats=external_repeats,
    )
