"""An event's data, to JSON and back."""

from collections.abc import Callable
from typing import Any

import msgspec

from fanline.errors import UsageError
from fanline.event import MAX_PAYLOAD_BYTES

PayloadDecoder = Callable[[msgspec.Raw], Any]


def _encode_model(value: Any) -> msgspec.Raw:
    if hasattr(value, "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=True))
    raise TypeError(f"a {type(value).__name__} has no JSON form")


_encode = msgspec.json.Encoder(enc_hook=_encode_model).encode


def encode_payload(data: object) -> bytes:
    try:
        payload = _encode(data)
    except (TypeError, UnicodeError, RecursionError, OverflowError) as error:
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
    if hasattr(kind, "model_validate_json"):
        return lambda raw: kind.model_validate_json(bytes(raw))
    try:
        return msgspec.json.Decoder(kind).decode
    except (TypeError, NameError) as error:
        raise UsageError(
            f"data={kind!r} cannot be decoded from JSON: {error}. Pass a dataclass, a msgspec "
            "struct or a pydantic model."
        ) from error
