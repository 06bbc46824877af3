"""Which settings of a policy undo what a queue's or an exchange's own arguments promise."""

import math
from collections.abc import Mapping
from typing import Any

from fanline.amqp.entities import Entity, Exchange


def harm(
    entity: Entity, definition: Mapping[str, Any], version: str, held_seconds: float = 0
) -> dict[str, str]:
    """Each harmful key of the effective policy, with its consequence.

    held_seconds: for how long a worker may hold a message of this queue.
    """
    found = {key: _consequence(entity, key, value, version) for key, value in definition.items()}
    if definition.get("overflow", entity.arguments.get("x-overflow")) == "reject-publish":
        # A full queue then refuses, and whoever sent the message keeps it.
        found |= {"max-length": "", "max-length-bytes": ""}
    if definition.get("consumer-timeout", math.inf) < held_seconds * 1000:
        found["consumer-timeout"] = "so RabbitMQ takes back events that a handler still runs"
    return {key: consequence for key, consequence in found.items() if consequence}


def _consequence(entity: Entity, key: str, value: Any, version: str) -> str:
    own = entity.arguments.get(f"x-{key}")
    if isinstance(entity, Exchange):
        diverts = key == "alternate-exchange" and key not in entity.arguments
        return "so a message that reaches no queue counts as delivered" if diverts else ""
    # For limits the lower value wins. Dead-letter arguments beat a policy; overflow does not.
    match key:
        case "message-ttl" if own is None:
            return "so a healthy backlog expires"
        case "message-ttl" if value < own:
            return "so retries come early"
        case "expires":
            return "so RabbitMQ deletes the queue when it is idle"
        case "max-length" | "max-length-bytes":
            return "so the oldest of a backlog are dropped"
        case "overflow" if own not in (None, value):
            return "so dead-lettering can lose messages"
        case "delivery-limit" if value < own and (value >= 0 or version.startswith("3.")):
            return "so a crash or a restart dead-letters innocent events"
        case "dead-letter-routing-key" if "x-message-ttl" in entity.arguments:
            return "so retries do not return to their lane"
        case _:
            return ""
