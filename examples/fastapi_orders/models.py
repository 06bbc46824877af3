"""The tables, and the events. `python models.py` creates the tables."""

import asyncio
import os
from decimal import Decimal
from uuid import UUID, uuid4

from pydantic import BaseModel
from sqlalchemy import ForeignKey, make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

# SQLAlchemy and fanline must use one database.
url = make_url(os.environ["FANLINE_DATABASE_URL"]).set(drivername="postgresql+psycopg")
engine = create_async_engine(url)
Session = async_sessionmaker(engine, expire_on_commit=False)


class Table(DeclarativeBase):
    pass


class Order(Table):
    __tablename__ = "orders"
    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    email: Mapped[str]
    total: Mapped[Decimal]
    currency: Mapped[str]


class Rate(Table):
    __tablename__ = "rates"
    currency: Mapped[str] = mapped_column(primary_key=True)
    euros: Mapped[Decimal]


class Invoice(Table):
    __tablename__ = "invoices"
    id: Mapped[UUID] = mapped_column(primary_key=True)
    order_id: Mapped[UUID] = mapped_column(ForeignKey(Order.id))
    euros: Mapped[Decimal]


class OrderPlaced(BaseModel, from_attributes=True):
    id: UUID
    email: str
    total: Decimal
    currency: str


class InvoiceIssued(BaseModel):
    id: UUID
    email: str
    euros: Decimal


async def create_tables() -> None:
    async with engine.begin() as connection:
        await connection.run_sync(Table.metadata.create_all)
    await engine.dispose()


if __name__ == "__main__":
    asyncio.run(create_tables())
