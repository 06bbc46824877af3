"""Compares the effects with the run's own record. It trusts neither the inbox nor the event log."""

from collections import Counter
from dataclasses import dataclass

from tests.chaos.app import MAIL_FILE
from tests.chaos.orders import UNTIL_MENDED
from tests.chaos.traffic import AUTHOR, FOLLOWER

_POSTS_COUNTED = "SELECT posts FROM fanline.author_totals WHERE author_id = %s"
# An external effect may be repeated, so a step counts where it first happened.
_STEPS = """
    SELECT (SELECT coalesce(sum(n), 0) FROM turns) - count(*), count(*) FILTER (WHERE n < before),
           coalesce(sum(times - 1) FILTER (WHERE NOT is_external), 0)::integer
    FROM (SELECT *, lag(n) OVER (PARTITION BY key ORDER BY at) AS before FROM (
        SELECT key, n, is_external, min(at) AS at, count(*) AS times FROM steps GROUP BY 1, 2, 3
    ) first) ordered
"""


@dataclass(frozen=True)
class Verdict:
    lost: int = 0
    doubled: int = 0
    wrongly_dead: int = 0
    uncommitted: int = 0
    """Effects of an event that was rolled back or never written."""
    out_of_order: int = 0
    external_repeats: int = 0
    """Allowed: an external effect happens at least once."""

    @property
    def passed(self):
        return not (
            self.lost or self.doubled or self.wrongly_dead or self.uncommitted or self.out_of_order
        )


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
        "WHERE coalesce(consumer, '') NOT IN ('ledger', 'mailer', 'timeline') AND error <> %s",
        UNTIL_MENDED,
    )
    [(steps_missing, out_of_order, steps_doubled)] = await pipeline.rows(_STEPS)
    parts = (ledger, mailer, timeline, charged, receipted, reserved)
    lost, repeats, wrongly_dead, uncommitted = map(sum, zip(*parts, strict=True))
    external_repeats = mailer[1] + charged[1] + receipted[1]
    own = Verdict(
        lost=lost + max(-counted, 0) + max(steps_missing, 0),
        doubled=repeats - external_repeats + max(counted, 0) + steps_doubled,
        wrongly_dead=wrongly_dead + len(others_dead),
        uncommitted=uncommitted + max(-steps_missing, 0),
        out_of_order=out_of_order,
        external_repeats=external_repeats,
    )
    between = await stage.services.faults()
    return Verdict(**{name: count + between[name] for name, count in vars(own).items()})
