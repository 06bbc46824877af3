"""Finds the queues that make an exchange refuse messages. The broker's refusal names none."""

from contextlib import suppress
from typing import Any

from fanline.amqp.connection import connected
from fanline.amqp.management import Management
from fanline.errors import FanlineError
from fanline.settings import Settings


async def full_queues(settings: Settings, exchange: str) -> list[str]:
    """If none is seen to be at its length, all that could have refused. Needs the HTTP API."""
    api = Management(settings)
    bound, queues = await _queues_behind(api, exchange), await api.listing("queues")
    limits = {name: _refuses_at(queues[name]) for name in sorted(bound & queues.keys())}
    full = []
    async with connected(settings) as broker:  # The API's counts are seconds old.
        for name, own in limits.items():
            if "max-length" in own:
                with suppress(FanlineError):  # It may be exclusive, or not ours to look at.
                    found = await broker.inspect(name)
                    if found and found[0] >= own["max-length"]:
                        full.append(name)
    return full or [name for name, own in limits.items() if own]


async def _queues_behind(api: Management, exchange: str) -> set[str]:
    bindings, reached, queues = await api.all_bindings(), [exchange], set()
    for source in reached:
        for binding in (each for each in bindings if each.source == source):
            if not binding.to_exchange:
                queues.add(binding.destination)
            elif binding.destination not in reached:
                reached.append(binding.destination)
    return queues


def _refuses_at(queue: dict[str, Any]) -> dict[str, int]:
    """Its limits, or none if it makes room by dropping its oldest messages."""
    given = [
        *((key.removeprefix("x-"), value) for key, value in (queue.get("arguments") or {}).items()),
        *(queue.get("effective_policy_definition") or {}).items(),
    ]
    if not any(key == "overflow" and "reject-publish" in str(value) for key, value in given):
        return {}
    limits = [(key, value) for key, value in given if key in ("max-length", "max-length-bytes")]
    return dict(sorted(limits, reverse=True))  # Of an argument and a policy, the lower wins.
