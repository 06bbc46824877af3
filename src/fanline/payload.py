"""An event's data, to JSON and back."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

import msgspec

from fanline.errors import UsageError
from fanline.event import MAX_PAYLOAD_BYTES
from fanline.payload_losses import Loss, may_lose, model_json, refuse_losses
from fanline.payload_losses import is_model as is_model

PayloadDecoder = Callable[[msgspec.Raw], Any]


def _encode_other(value: Any) -> object:
    if is_model(value):
        return msgspec.Raw(model_json(value))
    if isinstance(value, str):  # A subclass, such as what Django's templates render.
        return str.__str__(value)
    if isinstance(value, UUID):  # asyncpg's own.
        return str(value)
    if hasattr(value, "get_secret_value"):
        return None  # `refuse_losses` comes next, and names its place.
    raise TypeError(f"a {type(value).__name__} has no JSON form")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode


def encode_payload(data: object) -> bytes:
    """Refuses what would not arrive equal."""
    try:
        payload = _encode(data)  # First, since any reading uses up a model's lazy fields.
        if may_lose(data):
            refuse_losses(data)
    except Loss as error:
        raise UsageError(f"The event's data would not arrive as it is: {error}") from None
    except (TypeError, ValueError, RecursionError, OverflowError) as error:
        raise UsageError(
            f"The event's data cannot be sent as JSON: {error}. Pass dicts, lists, dataclasses, "
            "msgspec structs or pydantic models of plain values."
        ) from error
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise UsageError(
            f"The event's data is {len(payload):,} bytes as JSON, above the limit of "
            f"{MAX_PAYLOAD_BYTES:,}. Store it elsewhere and emit its key."
        )
    return payload


def payload_decoder(kind: Any) -> PayloadDecoder:
    """Decodes and validates JSON as `kind`: whatever msgspec knows, or a pydantic model."""
    if is_model(kind):
        return lambda raw: kind.model_validate_json(bytes(raw))
    try:
        # A decoder accepts any class, and would then fail on every event. A schema does not.
        msgspec.json.schema(kind, schema_hook=_require_model)
        return msgspec.json.Decoder(kind, dec_hook=_decode_nested_model).decode
    except (TypeError, NameError) as error:
        raise UsageError(
            f"data={kind!r} cannot be decoded from JSON: {str(error).partition(' - ')[0]}. Pass a "
            "dataclass, a msgspec struct or a pydantic model, with fields of plain types."
        ) from error


def _require_model(kind: type) -> dict[str, Any]:
    if kind is not object and not is_model(kind):
        raise NotImplementedError  # How a hook tells msgspec that a type is not its own.
    return {"type": "object"}


def _decode_nested_model(kind: Any, value: object) -> object:
    return kind.model_validate_json(_encode(value)) if is_model(kind) else value
