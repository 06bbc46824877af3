"""The shop takes orders, and notes the invoices that billing issues. Run it to place an order."""

import os
import time

import psycopg
from fanline import Consumer, Event, emit

orders = Consumer("orders")
TABLE = "CREATE TABLE IF NOT EXISTS orders (id serial PRIMARY KEY, cents integer, invoice integer)"


def place_order(db: psycopg.Connection, cents: int) -> int:
    [(order_id,)] = db.execute("INSERT INTO orders (cents) VALUES (%s) RETURNING id", [cents])
    emit(db, "order.paid", {"order_id": order_id, "cents": cents}, key=f"order:{order_id}")
    return order_id


@orders.transactional("invoice.issued", source="billing")
def note_invoice(events: list[Event], db: psycopg.Connection) -> None:
    update = "UPDATE orders SET invoice = %(number)s WHERE id = %(order_id)s"
    db.cursor().executemany(update, [event.data for event in events])


if __name__ == "__main__":
    with psycopg.connect(os.environ["FANLINE_DATABASE_URL"]) as db:
        db.execute(TABLE)
        order_id = place_order(db, 900)
        db.commit()
        print(f"Order {order_id} is paid. Waiting for billing.", flush=True)
        query = "SELECT invoice FROM orders WHERE id = %s AND invoice IS NOT NULL"
        while not (row := db.execute(query, [order_id]).fetchone()):
            time.sleep(0.05)
        print(f"Order {order_id} has invoice {row[0]}.", flush=True)
