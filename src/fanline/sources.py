"""Where an event comes from, if not from this installation, and how its stored names say so.

Ids, types and keys are unique only per source. So each is stored with it, as in
`order.paid from shop`, and the inbox, the audit and the order need know nothing of sources. No I/O.
"""

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from fanline.errors import UsageError
from fanline.event import FROM, is_name

NAMESPACE = r"(?!amq(\.|$))[A-Za-z0-9_.:-]{0,64}"
_MAX_EXCHANGE_BYTES = 160  # It becomes part of a queue's name.
_EXCHANGE = "exchange "
_STORED_TYPE = re.compile(rf"(.*){FROM}((?:exchange|queue) .+|[\w.:-]+)", re.DOTALL)


@dataclass(frozen=True)
class Exchange:
    """A RabbitMQ exchange that is not fanline's. fanline never declares or changes it.

    keys: as a source, binding keys beside the handlers' types, such as "stock.#" for CloudEvents
        whose routing key is not their type.
    """

    name: str
    _: KW_ONLY
    keys: Iterable[str] = ()

    def __post_init__(self) -> None:
        if not is_name(self.name, _MAX_EXCHANGE_BYTES):
            raise UsageError(
                f"{self.name!r:.80} cannot name an exchange. Use text of 1 to "
                f"{_MAX_EXCHANGE_BYTES} bytes."
            )
        keys = (self.keys,) if isinstance(self.keys, str) else tuple(self.keys)
        if not all(key == "" or is_name(key, 255) for key in keys):
            raise UsageError('keys= takes binding keys of up to 255 bytes, as in ["stock.#"].')
        object.__setattr__(self, "keys", keys)


class Source(NamedTuple):
    name: str
    """What `event.source` is."""
    is_exchange: bool = False

    @classmethod
    def of(cls, given: str | Exchange) -> "Source":
        if isinstance(given, Exchange):
            return cls(given.name, is_exchange=True)
        if not (isinstance(given, str) and re.fullmatch(NAMESPACE, given) and given.strip(".")):
            raise UsageError(
                f"source={given!r:.80} names nothing. Give another service's FANLINE_NAMESPACE, "
                'or Exchange("name") for a plain exchange.'
            )
        return cls(service_name(given))

    @classmethod
    def labelled(cls, label: str) -> "Source":
        return cls(label.removeprefix(_EXCHANGE), label.startswith(_EXCHANGE))

    @property
    def label(self) -> str:
        return _EXCHANGE * self.is_exchange + self.name

    def stored(self, name: str) -> str:
        """Of an id, a type or a key. An id may get ` #tag` after it, to tell it from a twin."""
        return f"{name}{FROM}{self.label}"

    def plain(self, stored: str) -> str:
        return stored.rpartition(FROM + self.label)[0] or stored


class Names(NamedTuple):
    event_id: str | None
    event_type: str | None
    source: str | None
    """Such as `shop` or `exchange warehouse`. None for this installation's own."""


def plain_names(event_id: str | None, event_type: str | None) -> Names:
    """As the sender knows them. Both must name the source, since an app's own may have any text."""
    if found := _STORED_TYPE.fullmatch(event_type or ""):
        plain_id, has_source, _ = (event_id or "").rpartition(FROM + found[2])
        if has_source or event_id is None:
            return Names(plain_id or None, found[1], found[2])
    return Names(event_id, event_type, None)


def is_or_is_from(column: str, given: str) -> str:
    """SQL, which an index serves: the column is that id, type or key, from any source or none."""
    start, end = f"{given} || '{FROM}'", f"{given} || '{FROM.rstrip()}!'"
    return f"({column} = {given} OR {column} >= {start} AND {column} < {end})"


def service_name(namespace: str) -> str:
    """`shop` and `shop.` give the same names on the broker, so they are the same service."""
    return re.sub(r"(?<=[A-Za-z0-9])\.$", "", namespace)


def prefix_of(namespace: str) -> str:
    return namespace + "." if namespace[-1:].isalnum() else namespace
