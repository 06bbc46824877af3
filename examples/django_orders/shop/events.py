from dataclasses import dataclass
from decimal import Decimal


@dataclass
class OrderPlaced:
    order_id: int
    email: str
    total: Decimal
    currency: str


@dataclass
class InvoiceIssued:
    invoice_id: int
    email: str
    euros: Decimal
