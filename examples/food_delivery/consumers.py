"""An order's saga. Its state is a column, and each step is an event with the order's key."""

import outside
from fanline import Consumer, SomeFailed, cancel, emit

orders = Consumer("orders", ordered=True)
# Apart from the saga, so that a webhook which waits or dies holds no order's key.
restaurants = Consumer("restaurants")
search = Consumer("search")


def move(db, order, was, to, note=None):
    """Returns the order's charge. None if it is in another state, as after a late answer."""
    update = "UPDATE orders SET state = %s, note = %s WHERE id = %s AND state = %s RETURNING charge"
    return next((charge for (charge,) in db.execute(update, [to, note, order, was])), None)


def record_charge(event, charge, db):
    order = event.data["order"]
    db.execute("UPDATE orders SET state = 'paid', charge = %s WHERE id = %s", [charge, order])
    emit(db, "order.paid", {"order": order, "restaurant": event.data["restaurant"]}, key=event.key)
    emit(db, "order.unanswered", {"order": order}, key=event.key, delay="15m", timer=event.key)


@orders.external("order.placed", then=record_charge)
def charge(event):
    return outside.charge(event.data["card"], event.data["cents"], event.event_id)


@orders.on_dead("order.placed")
def give_up(event, error, db):
    move(db, event.data["order"], "placed", "failed", error)


@orders.transactional("order.accepted")
def accept(events, db):
    for event in events:
        move(db, event.data["order"], "paid", "accepted")
        cancel(db, event.key)


@orders.transactional("order.refused", "order.unanswered", "order.unreachable")
def call_off(events, db):
    for event in events:
        order = event.data["order"]
        if charge := move(db, order, "paid", "cancelled", event.event_type):
            emit(db, "order.cancelled", {"order": order, "charge": charge}, key=event.key)
            cancel(db, event.key)


def record_refund(event, _, db):
    db.execute("UPDATE orders SET state = 'refunded' WHERE id = %s", [event.data["order"]])


@orders.external("order.cancelled", then=record_refund)
def refund(event):
    outside.call("refund", event.data["order"])


@restaurants.external("order.paid", rate="6/m", per=lambda event: event.data["restaurant"])
def tell_restaurant(event):
    outside.tell(event.data["restaurant"], event.data["order"])


@restaurants.on_dead("order.paid")
def report_unreachable(event, error, db):
    emit(db, "order.unreachable", {"order": event.data["order"]}, key=event.key)


@search.external("menu.changed", batch_size=200)
def index(events):
    for event in events:
        if event.data["dishes"]:
            outside.call("index", event.data["restaurant"], *event.data["dishes"])
    if empty := [event for event in events if not event.data["dishes"]]:
        raise SomeFailed({event.event_id: ValueError("The menu is empty.") for event in empty})
