import pytest

import shop


@pytest.fixture
def db(fanline_flow):
    with shop.connect() as connection:
        connection.autocommit = True
        connection.execute(f"{shop.TABLES}; TRUNCATE orders RESTART IDENTITY")
        yield connection


@pytest.fixture
def calls(tmp_path, monkeypatch):
    (log := tmp_path / "outside.log").touch()
    monkeypatch.setenv("OUTSIDE_LOG", str(log))
    return lambda kind: [line for line in log.read_text().splitlines() if line.startswith(kind)]


def states(db):
    return db.execute("SELECT state, note FROM orders ORDER BY id").fetchall()


def test_each_way_that_an_order_can_end(db, calls, fanline_flow):
    with db.transaction():
        accepted, refused, ignored = (shop.place_order(db, r, "visa", 900) for r in "abc")
        shop.place_order(db, "closed", "visa", 900)
        shop.place_order(db, "d", "declined", 900)
        # These answers come before the charges are made, and wait for them.
        shop.answer(db, accepted, True)
        shop.answer(db, refused, False)

    fanline_flow.advance("14m")
    assert states(db) == [
        ("accepted", None),
        ("refunded", "order.refused"),
        ("paid", None),
        ("refunded", "order.unreachable"),
        ("failed", "Permanent: The card was declined."),
    ]

    fanline_flow.advance("2m")
    with db.transaction():
        shop.answer(db, ignored, True)
    fanline_flow.drain()
    assert states(db)[:3:2] == [("accepted", None), ("refunded", "order.unanswered")]
    assert sorted(calls("refund")) == ["refund 2", "refund 3", "refund 4"]


def test_each_restaurant_has_its_own_rate(db, calls, fanline_flow):
    with db.transaction():
        for restaurant in ("busy", "busy", "busy", "quiet"):
            shop.place_order(db, restaurant, "visa", 900)
    fanline_flow.drain()
    assert (len(calls("tell busy")), len(calls("tell quiet"))) == (1, 1)
    fanline_flow.advance("30s")
    assert len(calls("tell busy")) == 3


def test_a_menu_is_indexed_once_the_edits_pause_or_after_five_minutes(db, calls, fanline_flow):
    for edit in range(17):
        with db.transaction():
            shop.change_menu(db, "roma", [f"pizza-{edit}"])
        fanline_flow.advance("21s")
    assert len(calls("index")) == 1
    fanline_flow.advance("30s")
    assert calls("index")[1:] == ["index roma pizza-16"]
