"""Billing issues one invoice for each order that the shop says is paid."""

from dataclasses import dataclass

import psycopg
from fanline import Consumer, Event, emit

invoices = Consumer("invoices", ordered=True)
TABLE = "CREATE TABLE IF NOT EXISTS invoices (number serial, order_id integer, cents integer)"


@dataclass
class Order:
    order_id: int
    cents: int


@invoices.lifespan
async def create_table(pool):
    async with pool.connection() as db:
        await db.execute(TABLE)
    yield


@invoices.transactional("order.paid", source="shop")
def issue(events: list[Event[Order]], db: psycopg.Connection) -> None:
    """Issues an invoice, and tells whoever subscribes."""
    insert = "INSERT INTO invoices (order_id, cents) VALUES (%s, %s) RETURNING number"
    for event in events:
        order = event.data
        [(number,)] = db.execute(insert, [order.order_id, order.cents])
        emit(db, "invoice.issued", {"order_id": order.order_id, "number": number}, key=event.key)
