"""An AsyncAPI 3 document of what an app's consumers take and forward, from their types. No I/O."""

import inspect
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import msgspec

from fanline import Consumer
from fanline.payload import is_model
from fanline.sources import Source, prefix_of
from fanline.topology.layout import Layout

_SCHEMAS = "#/components/schemas/"


@dataclass(frozen=True)
class _Operation:
    action: Literal["receive", "send"]
    consumer: str
    event_type: str
    other_side: Source | None
    data: Any
    description: str | None = None


def document(
    consumers: Collection[Consumer], namespace: str, title: str, version: str
) -> dict[str, Any]:
    operations = [each for consumer in consumers for each in _operations(consumer)]
    payloads, schemas = _schemas([each.data for each in operations])
    channels: dict[str, Any] = {}
    listed: dict[str, Any] = {}
    channel_ids: dict[tuple[Source | None, str], str] = {}
    for each, payload in zip(operations, payloads, strict=True):
        place = each.other_side, each.event_type
        if place not in channel_ids:
            side = [each.other_side.label] if each.other_side else []
            channel_ids[place] = _free_id(channels, *side, each.event_type)
            channels[channel_ids[place]] = _channel(*place, namespace)
        channel, at = channels[channel_ids[place]], f"#/channels/{channel_ids[place]}"
        # Each consumer has a message of its own, since each declares what it needs of the data.
        message_id = _free_id(channel["messages"], each.consumer)
        channel["messages"][message_id] = {"name": each.event_type, "payload": payload}
        name = _free_id(listed, each.consumer, each.action, channel_ids[place])
        listed[name] = {
            "action": each.action,
            "channel": {"$ref": at},
            "messages": [{"$ref": f"{at}/messages/{message_id}"}],
            "tags": [{"name": each.consumer}],
        } | ({"description": each.description} if each.description else {})
    return {
        "asyncapi": "3.0.0",
        "info": {"title": title, "version": version},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": listed,
        "components": {"schemas": schemas},
    }


def _operations(consumer: Consumer) -> Iterator[_Operation]:
    for stored, handler in sorted(consumer.handlers.items()):
        if not handler.broadcast:  # A job, or an `on_dead`.
            continue
        event_type = handler.source.plain(stored) if handler.source else stored
        forwarder = next((f for f in consumer.forwarders if f.forward == handler.function), None)
        data = forwarder.data if forwarder else handler.data
        about = inspect.getdoc(handler.function) if inspect.isfunction(handler.function) else None
        yield _Operation("receive", consumer.name, event_type, handler.source, data, about)
        if forwarder:
            yield _Operation(
                "send", consumer.name, event_type, Source(forwarder.exchange, True), data
            )


def _channel(side: Source | None, event_type: str, namespace: str) -> dict[str, Any]:
    exchange: dict[str, Any]
    if side and side.is_exchange:
        about, exchange = f"The exchange {side.name}, by this routing key.", {"name": side.name}
    else:
        about = f"Emitted by {f'the service {side.name}' if side else 'this service'}."
        exchange = {"name": Layout(prefix_of(side.name if side else namespace)).events}
    return {
        # Braces would stand for a parameter.
        "address": None if re.search(r"[{}?#]", event_type) else event_type,
        "description": about,
        "bindings": {"amqp": {"is": "routingKey", "exchange": exchange}},
        "messages": {},
    }


def _free_id(taken: Collection[str], *parts: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", ".".join(parts))
    candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, len(taken) + 2))
    return next(each for each in candidates if each not in taken)


def _schemas(kinds: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Each type's schema, and those that they refer to."""
    of_models: dict[str, Any] = {}

    def model_schema(kind: type) -> dict[str, Any]:
        if not is_model(kind):
            return {"description": "Any JSON."}
        # Two models may each have their own `Address`.
        scope = _free_id(of_models, kind.__module__.rpartition(".")[2], kind.__name__)
        schema = kind.model_json_schema(ref_template=f"{_SCHEMAS}{scope}.{{model}}")  # type: ignore[attr-defined]
        of_models.update({f"{scope}.{n}": each for n, each in schema.pop("$defs", {}).items()})
        of_models[scope] = schema
        return {"$ref": _SCHEMAS + scope}

    payloads, named = msgspec.json.schema_components(
        kinds, schema_hook=cache(model_schema), ref_template=f"{_SCHEMAS}{{name}}"
    )
    return _as_draft_7(list(payloads)), {n: _as_draft_7(s) for n, s in (named | of_models).items()}


def _as_draft_7(schema: Any) -> Any:
    """AsyncAPI's schemas extend that draft, which spells tuples and discriminators differently."""
    if isinstance(schema, list):
        return list(map(_as_draft_7, schema))
    if not isinstance(schema, dict):
        return schema
    converted = {
        name: value
        if name in ("default", "examples", "const", "enum")
        else {field: _as_draft_7(each) for field, each in value.items()}
        if name == "properties"
        else _as_draft_7(value)
        for name, value in schema.items()
        if name != "discriminator"
    }
    if "prefixItems" in converted:
        converted["additionalItems"] = converted.get("items", True)
        converted["items"] = converted.pop("prefixItems")
    return converted
