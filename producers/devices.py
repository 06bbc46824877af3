"""Registers, lists and deletes a user's devices."""

from typing import Literal

from fastapi import APIRouter, Response
from psycopg.types.json import Jsonb
from pydantic import BaseModel, Field

from fanline.consumers.push.providers import PROVIDERS, check_device
from fanline.errors import UsageError
from fanline.producers.routing import Answer, Id, UtcTime, fetch
from fanline.producers.url_guard import Allowlist
from fanline.web.routing import Database, Problem

router = APIRouter(prefix="/users/{user_id}/devices", tags=["Devices"])

Provider = Literal[*PROVIDERS]  # type: ignore[valid-type]

_REGISTER = "SELECT * FROM fanline.register_device(%s, %s, %s, %s, %s)"
_DELETE = "DELETE FROM fanline.devices WHERE user_id = %s AND id = %s RETURNING id"
_DEVICES = """
    SELECT id, user_id, provider, address, options->>'environment', options->>'address_type',
           registered_at, disabled_at, disabled_reason
    FROM fanline.devices WHERE user_id = %s
"""


class SubscriptionKeys(BaseModel):
    p256dh: str
    auth: str


class NewDevice(BaseModel, extra="forbid"):
    provider: Provider
    address: str = Field(
        description="A URL for webhook, webpush and ntfy; the device's token for fcm and apns.",
        examples=["https://example.com/hooks/fanline"],
    )
    secret: str | None = Field(None, description="webhook: `whsec_…`. By default a new one.")
    keys: SubscriptionKeys | None = Field(None, description="webpush: as the browser gives them.")
    token: str | None = Field(None, description="ntfy: an access token, or `user:password`.")
    address_type: Literal["token", "fid"] | None = Field(None, description="fcm")
    environment: Literal["production", "sandbox"] | None = Field(None, description="apns")


class Device(Answer):
    id: Id
    user_id: Id
    provider: Provider
    address: str
    environment: str | None
    address_type: str | None
    registered_at: UtcTime
    disabled_at: UtcTime | None
    disabled_reason: str | None


class RegisteredDevice(Device):
    secret: str | None = Field(None, description="A webhook's new secret. It is not shown again.")


class Devices(BaseModel):
    devices: list[Device]


@router.post(
    "",
    status_code=201,
    responses={200: {"model": RegisteredDevice, "description": "It was registered already."}},
)
async def register_device(
    user_id: Id, new: NewDevice, response: Response, pool: Database
) -> RegisteredDevice:
    """Registering an address again updates its device, and enables it if it was disabled."""
    given = new.model_dump(exclude={"provider", "address", "keys"}) | dict(new.keys or {})
    allowlist = Allowlist.load()
    try:
        *fields, options = check_device(new.provider, new.address, given, allowlist)
    except UsageError as error:
        raise Problem(422, str(error)) from error
    # A repeated request must not replace the secret that the receiver verifies with.
    keep_secret = new.provider == "webhook" and not (new.secret or "").strip()
    async with pool.connection() as db, db.transaction():
        cursor = await db.execute(_REGISTER, [user_id, *fields, Jsonb(options), keep_secret])
        [(device_id, verdict)] = await cursor.fetchall()
        [row] = await (await db.execute(f"{_DEVICES} AND id = %s", [user_id, device_id])).fetchall()
    if verdict == "renewed":
        response.status_code = 200
    shows_secret = verdict == "created" or not keep_secret
    return RegisteredDevice.of(*row, options.get("secret") if shows_secret else None)


@router.get("")
async def list_devices(user_id: Id, pool: Database) -> Devices:
    """Oldest first, the disabled ones too, and without their secrets."""
    rows = await fetch(pool, f"{_DEVICES} ORDER BY id", [user_id])
    return Devices(devices=[Device.of(*row) for row in rows])


@router.delete("/{device_id}", status_code=204)
async def delete_device(user_id: Id, device_id: Id, pool: Database) -> None:
    """It also stops the notifications that are waiting. Deleting twice is no error."""
    await fetch(pool, _DELETE, [user_id, device_id])
