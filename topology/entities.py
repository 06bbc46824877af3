"""One exchange, queue or binding on the broker: whether it is there, how it differs, making it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fanline.amqp.connection import NOT_FOUND, PRECONDITION_FAILED, Broker, Refused
from fanline.text import one_line
from fanline.topology.layout import Binding, Exchange, Queue

MIGRATE = "Run `fanline topology declare --migrate`."

_INEQUIVALENT = re.compile(r"inequivalent arg '(.+?)' for .*: received (.+) but current is (.+)")
_QUOTED = re.compile(r"'(.*?)'")


@dataclass(frozen=True)
class Mismatch:
    """An exchange or a queue that exists with other arguments."""

    kind: str
    name: str
    argument: str
    wanted: str
    found: str

    @property
    def problem(self) -> str:
        found = f"no {self.argument}" if self.found == "unset" else f"{self.argument} {self.found}"
        wanted = "it unset" if self.wanted == "unset" else self.wanted
        return f"The {self.kind} {self.name} has {found}, but fanline needs {wanted}."

    def __str__(self) -> str:
        return f"{self.problem} {MIGRATE}"


async def exists(broker: Broker, thing: Exchange | Queue) -> bool:
    try:
        await broker.call(f"{thing.noun}_declare", thing.name, passive=True)
    except Refused as refusal:
        if refusal.code != NOT_FOUND:
            raise
        return False
    return True


async def declare_one(broker: Broker, thing: Exchange | Queue) -> Mismatch | None:
    """The broker names only the first argument that differs."""
    options = {"durable": True, "arguments": dict(thing.arguments)}
    try:
        if isinstance(thing, Exchange):
            await broker.call("exchange_declare", thing.name, thing.kind, **options)
        else:
            await broker.call("queue_declare", thing.name, **options)
    except Refused as refusal:
        if refusal.code != PRECONDITION_FAILED or "inequivalent arg" not in refusal.text:
            raise
        # A reply holds 255 bytes, so long names push the values out.
        difference = _INEQUIVALENT.search(refusal.text)
        argument = refusal.text.split("'")[1]
        found = _from_phrase(difference[3]) if difference else "of another value"
        return Mismatch(
            thing.noun, thing.name, argument, shown(_wanted(thing).get(argument)), found
        )
    return None


def mismatches(thing: Exchange | Queue, described: Mapping[str, Any]) -> list[Mismatch]:
    """All that differs from the HTTP API's description of it."""
    wanted = _wanted(thing)
    found = {name: described[name] for name in wanted if name in described}
    found |= described["arguments"] or {}
    if isinstance(thing, Queue):
        found["x-queue-type"] = described["type"]
    return [
        Mismatch(thing.noun, thing.name, name, shown(wanted.get(name)), shown(found.get(name)))
        for name in found | wanted
        if wanted.get(name) != found.get(name)
    ]


async def bind(broker: Broker, binding: Binding) -> None:
    await _change(broker, "bind", binding)


async def unbind(broker: Broker, binding: Binding) -> None:
    """A binding that is not there is no error."""
    await _change(broker, "unbind", binding)


def shown(value: object) -> str:
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else one_line(value) or '""'


async def _change(broker: Broker, verb: str, binding: Binding) -> None:
    await broker.call(
        f"{'exchange' if binding.to_exchange else 'queue'}_{verb}",
        binding.destination,
        binding.source,
        routing_key=binding.key,
        arguments=dict(binding.arguments),
    )


def _wanted(thing: Exchange | Queue) -> dict[str, Any]:
    own = {"type": thing.kind, "internal": False} if isinstance(thing, Exchange) else {}
    return {**own, "durable": True, "auto_delete": False, **thing.arguments}


def _from_phrase(phrase: str) -> str:
    """From the broker's "the value '5' of type 'long'", "'5'" or "none"."""
    if quoted := _QUOTED.search(phrase):
        return shown(quoted[1])
    return "unset" if phrase == "none" else "of another value"
