"""What the web app does. Each function writes its rows and its events in one transaction."""

import os

import psycopg
from fanline import emit

TABLES = """
    CREATE TABLE IF NOT EXISTS orders (
        id serial PRIMARY KEY, restaurant text NOT NULL, card text NOT NULL, cents integer NOT NULL,
        state text NOT NULL DEFAULT 'placed', charge text, note text);
    CREATE TABLE IF NOT EXISTS menus (restaurant text PRIMARY KEY, dishes text[] NOT NULL)
"""


def connect():
    return psycopg.connect(os.environ["FANLINE_DATABASE_URL"])


def place_order(db, restaurant, card, cents):
    insert = "INSERT INTO orders (restaurant, card, cents) VALUES (%s, %s, %s) RETURNING id"
    [(order,)] = db.execute(insert, [restaurant, card, cents])
    data = {"order": order, "restaurant": restaurant, "card": card, "cents": cents}
    emit(db, "order.placed", data, key=f"order:{order}")
    return order


def answer(db, order, accepted):
    event_type = "order.accepted" if accepted else "order.refused"
    emit(db, event_type, {"order": order}, key=f"order:{order}")


def change_menu(db, restaurant, dishes):
    upsert = "INSERT INTO menus VALUES (%s, %s) ON CONFLICT (restaurant) DO UPDATE SET dishes = %s"
    db.execute(upsert, [restaurant, dishes, dishes])
    # A cook who edits for an hour is indexed every five minutes, and once more at the end.
    data = {"restaurant": restaurant, "dishes": dishes}
    emit(db, "menu.changed", data, delay="30s", timer=f"menu:{restaurant}", max_delay="5m")


if __name__ == "__main__":
    with connect() as connection:
        connection.execute(TABLES)
