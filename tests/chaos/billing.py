"""Handlers that know nothing of fanline. They call real clients, and let every error through."""

import os
import smtplib

import requests

from fanline import Consumer

billing = Consumer("billing")
TIMEOUT_SECONDS = 2


@billing.external("card.charge")
def charge(event):
    with requests.Session() as http:
        http.trust_env = False
        url = f"http://127.0.0.1:{os.environ['CHAOS_HTTP_PORT']}/{event.event_id}"
        http.post(url, timeout=TIMEOUT_SECONDS).raise_for_status()


@billing.external("receipt.send")
def send_receipt(event):
    port = int(os.environ["CHAOS_SMTP_PORT"])
    with smtplib.SMTP("127.0.0.1", port, "shop.test", TIMEOUT_SECONDS) as smtp:
        smtp.sendmail("shop@shop.test", "buyer@shop.test", event.event_id)


@billing.transactional("stock.reserve")
async def reserve(events, db):
    await db.execute("SET LOCAL lock_timeout = '200ms'")
    ids = [event.event_id for event in events]
    await db.execute("INSERT INTO reserved SELECT unnest(%s::text[])", [ids])
