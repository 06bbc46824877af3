"""The built-in consumer whose jobs keep every table bounded. The scheduler is its worker."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from fanline import Consumer
from fanline.errors import UsageError
from fanline.maintenance.housekeeping.expiry import expire, expiries
from fanline.maintenance.housekeeping.settings import HousekeepingSettings
from fanline.producers import housekeeping as built_in
from fanline.settings import Settings

HOUSEKEEPING = "housekeeping"


def with_housekeeping(settings: Settings, app: Mapping[str, Consumer]) -> dict[str, Consumer]:
    """The app's consumers and the built-in one, with the jobs that this app has a use for."""
    if HOUSEKEEPING in app:
        raise UsageError(f"The consumer name {HOUSEKEEPING} is fanline's own. Rename yours.")
    housekeeping = Consumer(HOUSEKEEPING)
    cron = partial(housekeeping.cron, timeout="10m")
    retention = timedelta(seconds=HousekeepingSettings.load().retention)
    # Each run reads the whole inbox, which a long retention makes large.
    often = "17 * * * *" if retention < timedelta(days=7) else "17 */6 * * *"
    cron(often, name="housekeeping.expire")(partial(expire, expiries(settings, app), retention))
    if built_in.has(app, "timeline"):
        cron("43 3 * * *", name="housekeeping.trim")(built_in.trim_timelines)
    return {**app, HOUSEKEEPING: housekeeping}
