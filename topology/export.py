"""The layout as RabbitMQ definitions, for a broker that is provisioned from files."""

from typing import Any

from fanline.topology.layout import Part


def definitions(parts: list[Part], vhost: str) -> dict[str, Any]:
    """The virtual host itself is left out: importing it would reset an existing one's settings."""
    listed: dict[str, Any] = {"exchanges": [], "queues": [], "bindings": []}
    for part in parts:
        for entity in part.entities:
            row = {"name": entity.name, "vhost": vhost, **entity.properties}
            listed[f"{entity.noun}s"].append(row | {"arguments": entity.arguments})
        for each in part.bindings:
            row = {"source": each.source, "destination": each.destination, "vhost": vhost}
            row |= {"destination_type": each.noun, "routing_key": each.key}
            listed["bindings"].append(row | {"arguments": each.arguments})
    return listed
