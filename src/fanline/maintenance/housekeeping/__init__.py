"""The built-in consumer whose jobs keep every table bounded. The scheduler is its worker."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from fanline import Consumer, apps
from fanline.errors import UsageError
from fanline.maintenance.housekeeping.expiry import expire
from fanline.settings import Settings
from fanline.store.expiry import retention_period

HOUSEKEEPING = "housekeeping"
# By the retention. Each run reads the whole inbox, which a long one makes large.
_EXPIRY_SCHEDULES = (
    (timedelta(hours=1), "* * * * *"),
    (timedelta(days=1), "7-59/10 * * * *"),
    (timedelta(days=7), "17 * * * *"),
    (timedelta.max, "17 */6 * * *"),
)


def with_housekeeping(settings: Settings, consumers: Mapping[str, Consumer]) -> dict[str, Consumer]:
    """These consumers and the built-in one, with the jobs that their apps have a use for."""
    if HOUSEKEEPING in consumers:
        raise UsageError(f"The consumer name {HOUSEKEEPING} is fanline's own. Rename yours.")
    housekeeping = Consumer(HOUSEKEEPING, database_defaults=False)
    cron = partial(housekeeping.cron, timeout="10m")
    retention = retention_period()
    often = next(cron for below, cron in _EXPIRY_SCHEDULES if retention < below)
    of_apps = {app.title: app.expiries(consumers) for app in apps.available()}
    cron(often, name="housekeeping.expire")(partial(expire, settings, of_apps, retention))
    for app in apps.available():
        for name, (schedule, job) in app.jobs(consumers).items():
            cron(schedule, name=name)(job)
    return {**consumers, HOUSEKEEPING: housekeeping}
