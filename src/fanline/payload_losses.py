"""Finds what JSON would drop or change in an event's data, which the encoders do in silence."""

import dataclasses
import json
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from fanline.text import one_line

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


class Loss(Exception):
    """Names the place and the remedy, and never the value."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"`{one_line(path, 200)}` {why}.")


def is_model(value: object) -> bool:
    """Whether it is a pydantic model, or a class of them."""
    return hasattr(value, "model_dump_json")


def model_json(model: Any) -> str:
    return model.model_dump_json(by_alias=True, round_trip=True)  # type: ignore[no-any-return]


def may_lose(data: object) -> bool:
    """A test at the speed of C that spares most data the walk of `refuse_losses`."""
    try:
        packed = _pack(data)
    except (TypeError, ValueError, OverflowError):
        return True
    return bool(
        (0xCB in packed and _HUGE_FLOAT.search(packed))
        or (0xC7 in packed and _BEFORE_1970 in packed)
    )


def _pack_other(value: Any) -> object:
    if is_model(value):
        schema = _schema_of(type(value))  # type: ignore[arg-type]
        if not (schema.is_irregular or any(kind.__subclasses__() for kind in schema.nested)):
            return value.model_dump(round_trip=True, warnings=False)
    raise TypeError


# MessagePack keeps a float's bits, and with `order` it refuses keys that are not text.
_pack = msgspec.msgpack.Encoder(
    enc_hook=_pack_other, order="deterministic", decimal_format="number"
).encode
_HUGE_FLOAT = re.compile(rb"\xcb[\x7f\xff]")
_BEFORE_1970 = b"\xc7\x0c\xff"  # Zones had offsets with seconds then.


def refuse_losses(value: Any, path: str = "data", sent: Any = _UNKNOWN) -> None:
    """Raises `Loss`. Inside a pydantic model, `sent` is what the model wrote for this value."""
    if type(value) in _PLAIN:
        return
    if isinstance(value, float | Decimal):
        if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
            raise Loss(path, _NOT_FINITE)
    elif isinstance(value, Mapping):
        _check_mapping(value, path, sent)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        aligned = isinstance(sent, list) and len(sent) == len(value)
        for index, item in enumerate(value):
            refuse_losses(item, f"{path}[{index}]", sent[index] if aligned else _UNKNOWN)
    elif isinstance(value, datetime):
        if (offset := value.utcoffset()) and offset.total_seconds() % 60:
            raise Loss(path, _ODD_OFFSET)
    elif isinstance(value, Enum):
        refuse_losses(value.value, path)
    elif isinstance(value, type):
        return
    elif hasattr(value, "get_secret_value"):
        if sent != value.get_secret_value():  # A serializer may reveal it on purpose.
            raise Loss(path, _SECRET)
    elif is_model(value):
        _check_model(value, path, json.loads(model_json(value)) if sent is _UNKNOWN else sent)
    else:
        _check_fields(value, path, sent)


def _check_mapping(value: Mapping[Any, Any], path: str, sent: Any) -> None:
    written = sent if isinstance(sent, dict) else None
    if all(type(key) is str for key in value):
        if written is not None and len(written) < len(value):
            raise Loss(f"{path}[{next(key for key in value if key not in written)!r}]", _LEFT_OUT)
    else:
        for key in value:
            refuse_losses(key, f"a key of {path}")
        keys = written or msgspec.to_builtins(dict.fromkeys(value), str_keys=True, enc_hook=str)
        if len(keys) < len(value):
            raise Loss(path, _SAME_KEYS)
    in_order = iter(written.values() if written and len(written) == len(value) else ())
    for key, item in value.items():
        beside = next(in_order, _UNKNOWN)
        if type(item) not in _PLAIN:
            refuse_losses(item, f"{path}[{key!r}]", (written or {}).get(key, beside))


def _check_model(model: Any, path: str, sent: Any) -> None:
    kind: Any = type(model)
    if _schema_of(kind).may_change:
        _check_round_trip(model, path, sent)
    if kind.__pydantic_root_model__:
        refuse_losses(model.root, path, sent)
    else:
        _check_fields(model, path, sent)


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
            refuse_losses(value, f"{path}.{name}")
            raise Loss(f"{path}.{name}", _CHANGED)


def _check_fields(value: Any, path: str, sent: Any) -> None:
    decorators = getattr(value, "__pydantic_decorators__", None)
    by_field = isinstance(sent, dict) and not (decorators and decorators.model_serializers)
    declared = getattr(type(value), "__pydantic_fields__", {})
    for name, item in _fields(value):
        field = declared.get(name)
        key = (field and field.serialization_alias) or name
        if not by_field:
            refuse_losses(item, f"{path}.{name}")
        elif key in sent or name in sent:
            refuse_losses(item, f"{path}.{name}", sent.get(key, sent.get(name)))
        elif field is None and len(sent) >= len(_fields(value)):  # The model has renamed it.
            refuse_losses(item, f"{path}.{name}")
        elif field is None or item != field.get_default(
            call_default_factory=True, validated_data=vars(value)
        ):
            raise Loss(f"{path}.{name}", _LEFT_OUT)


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


class _Schema(NamedTuple):
    may_change: bool
    """At any depth, it has a serializer of the user's own or an alias for one direction."""
    is_irregular: bool
    """It may write other than all its fields as they are."""
    nested: tuple[type, ...]
    """The classes that its fields declare. Of a subclass, pydantic writes only their fields."""


@lru_cache(maxsize=1024)
def _schema_of(kind: Any) -> _Schema:
    nodes = list(_nodes(kind.__pydantic_core_schema__))
    functions = [node["serialization"].get("function") for node in nodes if "serialization" in node]
    may_change = any(
        not (getattr(function, "__module__", None) or "").startswith("pydantic")
        for function in functions
        if function
    ) or any(node.get("serialization_alias") != node.get("validation_alias") for node in nodes)
    omits = any(
        node["type"] in ("any", "typed-dict")
        or node.get("serialization_exclude")
        or node.get("serialization_exclude_if")
        or node.get("config", {}).get("extra_fields_behavior") == "allow"
        for node in nodes
    )
    nested = [node["cls"] for node in nodes if node["type"] in ("model", "dataclass")]
    if not any(node["type"] == "definition-ref" for node in nodes):  # It does not hold itself.
        nested.remove(kind)
    return _Schema(may_change, may_change or omits, tuple(nested))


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
