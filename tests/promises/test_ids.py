from tests.support.waiting import eventually


async def test_two_consumers_follow_ups_of_one_event_both_arrive(app, pipeline):
    await app.declare("""
        billing, mail = Consumer("billing"), Consumer("mail")

        @shop.transactional("order.paid")
        def pack(events, db):
            for event in events:
                emit(db, "order.packed", {}, event_id=event.follow_up_id("notify"))

        @billing.transactional("order.paid")
        def invoice(events, db):
            for event in events:
                emit(db, "invoice.issued", {}, event_id=event.follow_up_id("notify"))

        mail.external("order.packed", "invoice.issued")(lambda event: note(event))
    """)
    await pipeline.run("shop", "billing", "mail")
    await pipeline.emit("order.paid", {})
    await eventually(lambda: len(app.calls()), 2)
