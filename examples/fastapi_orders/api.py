from decimal import Decimal
from uuid import UUID

from fanline import emit_async
from fastapi import FastAPI
from pydantic import BaseModel, Field

from models import Order, OrderPlaced, Rate, Session

app = FastAPI()


class NewOrder(BaseModel):
    email: str = Field(pattern=r"^[\w.+-]+@[\w.-]+$", max_length=254)
    total: Decimal = Field(gt=0, max_digits=10, decimal_places=2)
    currency: str = Field(pattern="^[A-Z]{3}$")


@app.post("/orders", status_code=201)
async def place_order(new: NewOrder) -> dict[str, UUID]:
    async with Session.begin() as session:  # The order and its event commit together.
        session.add(order := Order(**new.model_dump()))
        await session.flush()
        await emit_async(session, "order.placed", OrderPlaced.model_validate(order))
    return {"id": order.id}


@app.put("/rates/{currency}", status_code=204)
async def set_rate(currency: str, euros: Decimal) -> None:
    async with Session.begin() as session:
        await session.merge(Rate(currency=currency, euros=euros))
