"""The layout as RabbitMQ definitions, for a broker that is provisioned from files."""

from collections.abc import Iterable
from typing import Any

from fanline.store import consumers as registry
from fanline.topology.layout import Layout


def definitions(
    layout: Layout, consumers: Iterable[registry.Registration], vhost: str
) -> dict[str, Any]:
    """The virtual host itself is left out: importing it would reset an existing one's settings."""
    parts = layout.parts(consumers)
    lasting = {"vhost": vhost, "durable": True, "auto_delete": False}
    return {
        "exchanges": [
            {
                "name": exchange.name,
                "type": exchange.kind,
                **lasting,
                "internal": False,
                "arguments": dict(exchange.arguments),
            }
            for part in parts
            for exchange in part.exchanges
        ],
        "queues": [
            {"name": queue.name, **lasting, "arguments": dict(queue.arguments)}
            for part in parts
            for queue in part.queues
        ],
        "bindings": [
            {
                "source": binding.source,
                "destination": binding.destination,
                "destination_type": "exchange" if binding.to_exchange else "queue",
                "routing_key": binding.key,
                "vhost": vhost,
                "arguments": dict(binding.arguments),
            }
            for part in parts
            for binding in part.bindings
        ],
    }
