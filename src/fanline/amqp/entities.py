"""Exchanges, queues and bindings as values, and how one on the broker can differ."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from fanline.text import one_line

MIGRATE = "Run `fanline topology declare --migrate`."

Arguments = Mapping[str, str | int]


@dataclass(frozen=True)
class Entity:
    """An exchange or a queue. It is always durable."""

    noun: ClassVar[str]
    name: str
    arguments: Arguments = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str]:
        return self.noun, self.name

    @property
    def properties(self) -> dict[str, Any]:
        """As the HTTP API and definition files name them."""
        own = {"type": self.kind, "internal": False} if isinstance(self, Exchange) else {}
        return {**own, "durable": True, "auto_delete": False}


@dataclass(frozen=True)
class Exchange(Entity):
    noun = "exchange"
    kind: str = "fanout"


@dataclass(frozen=True)
class Queue(Entity):
    noun = "queue"
    detour: tuple[str, tuple[str, ...]] | None = None
    """For one that dead-letters by the default exchange: the exchange to use if that is forbidden,
    and the queues that it must reach."""


@dataclass(frozen=True)
class Binding:
    source: str
    destination: str
    to_exchange: bool = False
    key: str = ""
    arguments: Arguments = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.source} -> {self.destination}" + (f" (key {self.key})" if self.key else "")

    @property
    def noun(self) -> str:
        """Of its destination."""
        return Exchange.noun if self.to_exchange else Queue.noun

    @property
    def ends(self) -> set[tuple[str, str]]:
        return {(Exchange.noun, self.source), (self.noun, self.destination)}


@dataclass(frozen=True)
class Mismatch:
    """An argument that has another value on the broker."""

    entity: Entity
    argument: str
    found: str

    @classmethod
    def from_refusal(cls, entity: Entity, text: str) -> Self:
        # A refusal holds 255 bytes, so long names push the value out.
        current = re.search(r"but current is (?:(none)$|.*?'(.*?)')", text)
        found = shown(current[2]) if current else "of another value"
        return cls(entity, text.split("'")[1], found)

    @classmethod
    def from_api(cls, entity: Entity, described: Mapping[str, Any]) -> list[Self]:
        wanted = entity.properties | dict(entity.arguments)
        found = {name: described[name] for name in wanted if name in described}
        found |= described["arguments"] or {}
        if isinstance(entity, Queue):
            found["x-queue-type"] = described["type"]
        differing = [name for name in found | wanted if wanted.get(name) != found.get(name)]
        return [cls(entity, name, shown(found.get(name))) for name in differing]

    @property
    def wanted(self) -> str:
        return shown((self.entity.properties | dict(self.entity.arguments)).get(self.argument))

    @property
    def problem(self) -> str:
        found = f"no {self.argument}" if self.found == "unset" else f"{self.argument} {self.found}"
        wanted = "it unset" if self.wanted == "unset" else self.wanted
        return f"The {' '.join(self.entity.key)} has {found}, but fanline needs {wanted}."

    def __str__(self) -> str:
        return f"{self.problem} {MIGRATE}"


def shown(value: object) -> str:
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else one_line(value) or '""'
