"""Why no table grows for ever. A test holds this to the schema, and docs/how-to/jobs.md to this."""

from collections.abc import Mapping
from functools import partial

from fanline import Consumer
from fanline.jobs.scheduling import history
from fanline.maintenance.housekeeping import expiry
from fanline.maintenance.housekeeping.expiry import Expiry
from fanline.producers import housekeeping as built_in
from fanline.settings import Settings
from fanline.topology import unsubscribed

_USERS_DATA = "The users' own data, which grows only with them and goes when they are erased."

BOUNDED_OTHERWISE = {
    "outbox": "The relay moves each row to the event log.",
    "timeline_entries": "housekeeping.trim cuts each timeline to its cap.",
    "samples": "The monitor keeps the last hour.",
    "alerts": "A row lasts until the webhook has been told that its alert is over.",
    "replacements": "A row lasts until its queue or exchange has been replaced.",
    "expected": "The relay's accounting removes a row once its event has arrived.",
    "held": "A row lasts until a worker has room for its event.",
    **dict.fromkeys(
        ["consumers", "subscriptions", "outcome_counts", "watermarks", "breakers"],
        "A few rows for each consumer.",
    ),
    **dict.fromkeys(["feed_settings", "installation", "shedding"], "One row."),
    "migrations": "One row for each migration.",
    **dict.fromkeys(
        ["users", "follower_counts", "timeline_floors", "author_totals"], "One row for each user."
    ),
    **dict.fromkeys(["posts", "follows", "blocks", "mutes", "devices"], _USERS_DATA),
}


def expiries(settings: Settings, app: Mapping[str, Consumer]) -> dict[str, Expiry]:
    """By table. An inbox row outlasts its log rows and letters, and a run its inbox rows."""
    tables: dict[str, Expiry] = {
        "event_log": partial(expiry.event_log, settings),
        "dead_letters": partial(expiry.resolved_letters, settings),
        "dead_letter_actions": expiry.letter_actions,
        "withdrawn": expiry.withdrawn,
        "inbox": expiry.inbox,
        "attempts": expiry.attempts,
        "jobs": expiry.deleting(history.EXPIRE_JOBS),
        "job_runs": expiry.deleting(history.EXPIRE_RUNS),
        "idempotency_keys": expiry.idempotency_keys,
        "crash_marks": expiry.crash_marks,
        "workers": expiry.workers,
        "rewinds": expiry.rewinds,
        "unsubscribed": expiry.deleting(unsubscribed.EXPIRE),
        "orphans": expiry.orphans,
        "uncounted_follows": expiry.uncounted_follows,
    }
    if built_in.has(app, "push"):
        tables["push_deliveries"] = built_in.push_deliveries()
    if built_in.has(app, "analytics"):  # Last, since counting waits until their step commits.
        tables |= {"author_hours": built_in.author_hours, "hourly_totals": built_in.hourly_totals}
    return tables
