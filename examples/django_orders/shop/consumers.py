from django.core.mail import send_mail
from django.db.backends.base.base import BaseDatabaseWrapper
from fanline import Consumer, Event, Permanent, emit

from .events import InvoiceIssued, OrderPlaced
from .models import Invoice, Rate

billing = Consumer("billing")
mail = Consumer("mail")


@billing.transactional("order.placed", orm="django")
def issue_invoices(events: list[Event[OrderPlaced]], db: BaseDatabaseWrapper) -> None:
    rates = {"EUR": 1, **dict(Rate.objects.values_list("currency", "euros"))}
    for order in (event.data for event in events):
        if order.currency not in rates:
            raise Permanent(f"There is no rate for {order.currency}.")
        euros = round(order.total * rates[order.currency], 2)
        invoice = Invoice.objects.create(order_id=order.order_id, euros=euros)
        emit(db, "invoice.issued", InvoiceIssued(invoice.pk, order.email, euros))


@mail.external("invoice.issued")
def send_invoice(event: Event[InvoiceIssued]) -> None:
    invoice = event.data
    text = f"Please pay {invoice.euros} EUR."
    send_mail(f"Invoice {invoice.invoice_id}", text, "shop@example.com", [invoice.email])
