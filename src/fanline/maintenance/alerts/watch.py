"""Looks for alerts and tells the webhook. Any number may run: they take turns."""

import asyncio

from fanline.lifecycle import keep_running, wait_any
from fanline.maintenance.alerts import ledger, rules, webhook
from fanline.postgres import database
from fanline.settings import Settings

_LOOK_SECONDS = 5
_AFTER_FAILURE_SECONDS = 15
_DEADLINE_SECONDS = 50
# The timeout frees the lock of a frozen process.
_TAKE_TURN = """
    SELECT pg_try_advisory_xact_lock(hashtext('fanline'), hashtext('alerts')), now(),
           set_config('idle_in_transaction_session_timeout', '60s', true)
"""


async def run_alerts(settings: Settings, stop: asyncio.Event) -> None:
    """Returns once `stop` is set, or at once if there is no webhook."""
    url = webhook.AlertSettings.load().alert_webhook_url

    async def session() -> None:
        async with database.connection(settings) as turn, database.connection(settings) as db:
            while not stop.is_set():
                async with database.deadline(settings, _DEADLINE_SECONDS):
                    fine = await alert_once(settings, turn, db, url)
                await wait_any(stop, timeout=_LOOK_SECONDS if fine else _AFTER_FAILURE_SECONDS)

    if url:
        await keep_running(session, stop)


async def alert_once(
    settings: Settings, turn: database.Connection, db: database.Connection, url: str
) -> bool:
    """False if the receiver failed, which leaves the news for the next time.

    `turn` holds the lock from the look to the record, so nobody tells an older state after it.
    """
    async with turn.transaction():
        [(my_turn, now, _)] = await (await turn.execute(_TAKE_TURN)).fetchall()
        if not my_turn:
            return True
        await ledger.update(db, await rules.find(settings, db))
        if notices := await ledger.news(db, now):
            if not await webhook.post(url, webhook.message(notices, settings.namespace)):
                return False
            await ledger.mark_told(db, now)
    return True
