"""An event's data, to JSON and back. What the encoders would silently drop or change is refused."""

import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

import msgspec

from fanline.errors import UsageError
from fanline.event import MAX_PAYLOAD_BYTES
from fanline.text import one_line

PayloadDecoder = Callable[[msgspec.Raw], Any]

_UNKNOWN: Any = object()
_PLAIN = frozenset({str, int, bool, type(None)})
_SECRET = (
    "is a secret, and events are stored and shown as plain text. Emit a key by which the handler "
    "can look it up, or else its `get_secret_value()`"
)
_NOT_FINITE = "is NaN or infinite, which JSON cannot hold. Emit None or text in its place"
_ODD_OFFSET = "has an offset with seconds, which JSON times lack. Emit its `astimezone(UTC)`"
_SAME_KEYS = "has keys that are the same as text, such as 1 and '1'. Use keys of one type"
_LEFT_OUT = (
    "would be left out: it is excluded, or the declared type lacks it. Declare the type that has "
    "it, or emit `model.model_dump()` to send the rest"
)
_CHANGED = (
    "would come back changed by its model's serializer or alias. Mend that, or emit "
    "`model.model_dump(mode='json', by_alias=True)` to send it so"
)


class _Loss(Exception):
    """Its arguments are the place and one of the texts above, and never the value."""


def encode_payload(data: object) -> bytes:
    """Refuses what would not arrive equal."""
    try:
        payload = _encode(data)  # First, since any reading uses up a model's lazy fields.
        if _may_lose(data):
            _check(data)
    except _Loss as loss:
        path, why = loss.args
        raise UsageError(
            f"The event's data would not arrive as it is: `{one_line(path, 200)}` {why}."
        ) from None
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


def is_model(value: object) -> bool:
    """Whether it is a pydantic model, or a class of them."""
    return hasattr(value, "model_dump_json")


def _model_json(model: Any) -> Any:
    return model.model_dump_json(by_alias=True, round_trip=True)


def _encode_other(value: Any) -> object:
    if is_model(value):
        return msgspec.Raw(_model_json(value))
    if isinstance(value, str):  # A subclass, such as what Django's templates render.
        return str.__str__(value)
    if isinstance(value, UUID):  # asyncpg's own.
        return str(value)
    if hasattr(value, "get_secret_value"):
        return None  # `_check` comes next, and names its place.
    raise TypeError(f"a {type(value).__name__} has no JSON form")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode


def _require_model(kind: type) -> dict[str, Any]:
    if kind is not object and not is_model(kind):
        raise NotImplementedError  # How a hook tells msgspec that a type is not its own.
    return {"type": "object"}


def _decode_nested_model(kind: Any, value: object) -> object:
    return kind.model_validate_json(_encode(value)) if is_model(kind) else value


def _may_lose(data: object) -> bool:
    """A test at the speed of C that spares most data the walk of `_check`."""
    try:
        packed = _pack(data)
    except (TypeError, ValueError, OverflowError):
        return True
    return bool(
        (0xCB in packed and _HUGE_FLOAT.search(packed))
        or (0xC7 in packed and _BEFORE_1970 in packed)
    )


def _pack_other(value: Any) -> object:
    nested = _nested_classes(value.__class__) if is_model(value) else None
    # Of a subclass in a field, pydantic writes only what the declared class has.
    if nested is not None and not any(kind.__subclasses__() for kind in nested):
        return value.model_dump(round_trip=True, warnings=False)
    raise TypeError


# MessagePack keeps a float's bits, and with `order` it refuses keys that are not text.
_pack = msgspec.msgpack.Encoder(
    enc_hook=_pack_other, order="deterministic", decimal_format="number"
).encode
_HUGE_FLOAT = re.compile(rb"\xcb[\x7f\xff]")
_BEFORE_1970 = b"\xc7\x0c\xff"  # Zones had offsets with seconds then.


def _check(value: Any, path: str = "data", sent: Any = _UNKNOWN) -> None:
    """Inside a pydantic model, `sent` is what the model wrote for this value."""
    if type(value) in _PLAIN or isinstance(value, type):
        return
    if isinstance(value, float | Decimal):
        if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
            raise _Loss(path, _NOT_FINITE)
    elif isinstance(value, Mapping):
        _check_mapping(value, path, sent)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        aligned = isinstance(sent, list) and len(sent) == len(value)
        for index, item in enumerate(value):
            _check(item, f"{path}[{index}]", sent[index] if aligned else _UNKNOWN)
    elif isinstance(value, datetime):
        if (offset := value.utcoffset()) and offset.total_seconds() % 60:
            raise _Loss(path, _ODD_OFFSET)
    elif isinstance(value, Enum):
        _check(value.value, path)
    elif hasattr(value, "get_secret_value"):
        if sent != value.get_secret_value():  # A serializer may reveal it on purpose.
            raise _Loss(path, _SECRET)
    elif is_model(value):
        sent = json.loads(_model_json(value)) if sent is _UNKNOWN else sent
        if _may_change(value.__class__):
            _check_round_trip(value, path, sent)
        if value.__pydantic_root_model__:
            _check(value.root, path, sent)
        else:
            _check_fields(value, path, sent)
    else:
        _check_fields(value, path, sent)


def _check_mapping(value: Mapping[Any, Any], path: str, sent: Any) -> None:
    written = sent if isinstance(sent, dict) else None
    if all(type(key) is str for key in value):
        if written is not None and len(written) < len(value):
            raise _Loss(f"{path}[{next(key for key in value if key not in written)!r}]", _LEFT_OUT)
    else:
        for key in value:
            _check(key, f"a key of {path}")
        keys = written or msgspec.to_builtins(dict.fromkeys(value), str_keys=True, enc_hook=str)
        if len(keys) < len(value):
            raise _Loss(path, _SAME_KEYS)
    in_order = iter(written.values() if written and len(written) == len(value) else ())
    for key, item in value.items():
        beside = next(in_order, _UNKNOWN)
        if type(item) not in _PLAIN:
            _check(item, f"{path}[{key!r}]", (written or {}).get(key, beside))


def _check_round_trip(model: Any, path: str, sent: Any) -> None:
    """Only reading it back tells whether such a model keeps a value."""
    from pydantic_core import to_json

    try:
        back = type(model).model_validate_json(json.dumps(sent))
    except Exception:
        return  # It is written for another reader, and none can take it for the original.
    for name, value in model:
        # By their JSON too: in a field of no type, a UUID or a date comes back as text.
        if (read := getattr(back, name, None)) != value and to_json(read) != to_json(value):
            _check(value, f"{path}.{name}")
            raise _Loss(f"{path}.{name}", _CHANGED)


def _check_fields(value: Any, path: str, sent: Any) -> None:
    decorators = getattr(value, "__pydantic_decorators__", None)
    by_field = isinstance(sent, dict) and not (decorators and decorators.model_serializers)
    declared = getattr(type(value), "__pydantic_fields__", {})
    fields = _fields(value)
    for name, item in fields:
        field = declared.get(name)
        key = (field and field.serialization_alias) or name
        if by_field and (key in sent or name in sent):
            _check(item, f"{path}.{name}", sent.get(key, sent.get(name)))
        elif not by_field or (field is None and len(sent) >= len(fields)):  # It was renamed.
            _check(item, f"{path}.{name}")
        elif field is None or item != field.get_default(
            call_default_factory=True, validated_data=vars(value)
        ):
            raise _Loss(f"{path}.{name}", _LEFT_OUT)


def _fields(value: Any) -> list[tuple[str, Any]]:
    if is_model(value):
        kept = type(value).__pydantic_fields__
        fields = [(name, item) for name, item in vars(value).items() if name in kept]
        return [*fields, *(value.__pydantic_extra__ or {}).items()]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, msgspec.Struct):
        names = list(value.__struct_fields__)
    else:
        names = [field.name for field in getattr(value, "__attrs_attrs__", ())]
    return [(name, getattr(value, name, None)) for name in names]


@lru_cache(maxsize=1024)
def _may_change(kind: Any) -> bool:
    """Whether it has, at any depth, a serializer of the user's own or a one-way alias."""
    for node in _nodes(kind.__pydantic_core_schema__):
        function = node.get("serialization", {}).get("function")
        if function and not str(getattr(function, "__module__", "")).startswith("pydantic"):
            return True
        if node.get("serialization_alias") != node.get("validation_alias"):
            return True
    return False


@lru_cache(maxsize=1024)
def _nested_classes(kind: Any) -> list[type] | None:
    """Those that a model's fields declare. None if it may not write all its fields as they are."""
    nodes = list(_nodes(kind.__pydantic_core_schema__))
    if _may_change(kind) or any(
        node["type"] in ("any", "typed-dict")
        or node.get("serialization_exclude")
        or node.get("serialization_exclude_if")
        or node.get("config", {}).get("extra_fields_behavior") == "allow"
        for node in nodes
    ):
        return None
    nested = [node["cls"] for node in nodes if node["type"] in ("model", "dataclass")]
    if not any(node["type"] == "definition-ref" for node in nodes):  # It does not hold itself.
        nested.remove(kind)
    return nested


def _nodes(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)
        if is_node:
            yield schema
        for key, part in schema.items():
            if not (is_node and key in ("default", "metadata")):
                yield from _nodes(part)
    elif isinstance(schema, list | tuple):
        for part in schema:
            yield from _nodes(part)
