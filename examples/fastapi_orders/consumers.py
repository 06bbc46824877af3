import os
from email.message import EmailMessage
from pathlib import Path
from uuid import uuid4

from fanline import Consumer, Event, Permanent, emit_async
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from models import Invoice, InvoiceIssued, OrderPlaced, Rate, Session

billing = Consumer("billing")
mail = Consumer("mail")


@billing.transactional("order.placed", orm=Session)
async def issue_invoices(events: list[Event[OrderPlaced]], session: AsyncSession) -> None:
    rates = {"EUR": 1} | {rate.currency: rate.euros for rate in await session.scalars(select(Rate))}
    for order in (event.data for event in events):
        if order.currency not in rates:
            raise Permanent(f"There is no rate for {order.currency}.")
        euros = round(order.total * rates[order.currency], 2)
        issued = InvoiceIssued(id=uuid4(), email=order.email, euros=euros)
        session.add(Invoice(id=issued.id, order_id=order.id, euros=euros))
        await emit_async(session, "invoice.issued", issued)


@mail.external("invoice.issued")
def send_invoice(event: Event[InvoiceIssued]) -> None:
    """It writes the message to a directory. To send it, use `smtplib.SMTP.send_message`."""
    invoice, message = event.data, EmailMessage()
    message["To"], message["Subject"] = invoice.email, f"Invoice {invoice.id}"
    message.set_content(f"Please pay {invoice.euros} EUR.")
    directory = Path(os.environ.get("MAIL_DIRECTORY", "mail"))
    directory.mkdir(exist_ok=True)
    (directory / f"{invoice.id}.eml").write_bytes(bytes(message))
