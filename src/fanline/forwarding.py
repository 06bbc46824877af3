"""The handler behind `Consumer.forward`: each event becomes a plain message on an exchange."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from fanline import tracing
from fanline.errors import ServerAway, SomeFailed, Unavailable, UsageError
from fanline.event import Event

if TYPE_CHECKING:
    from fanline.amqp.publisher import Message, Publisher

FORWARD_SECONDS = 60


class Unroutable(Exception):
    """No queue would get the message."""


class Rejected(Exception):
    """The broker does not take this message."""


@dataclass(eq=False)
class Forwarder:
    exchange: str
    event_types: Sequence[str]
    data: Any
    publisher: "Publisher | None" = None
    """A worker sets it."""

    async def forward(self, events: list[Event[msgspec.Raw]]) -> None:
        from fanline.amqp import transport
        from fanline.amqp.publisher import Answer

        if self.publisher is None:
            raise UsageError("Only a worker can forward. Test it with fanline_flow.")
        try:
            answers = await self.publisher.offer(list(map(self._message, events)))
        except transport.Refused as refused:
            if refused.text.startswith("PRECONDITION_FAILED"):  # It is too large, say.
                raise Rejected(refused.text) from None
            raise Unavailable(refused.text) from None
        except (ServerAway, transport.Denied) as away:
            raise Unavailable(away) from None
        errors: dict[str, BaseException] = {}
        for event, answer in zip(events, answers, strict=True):
            if answer is Answer.RETURNED:
                errors[event.event_id] = Unroutable(
                    f"No queue is bound to the exchange {self.exchange} for {event.event_type}."
                )
            elif answer is Answer.REFUSED:
                errors[event.event_id] = Unavailable(f"A queue behind {self.exchange} is full.")
        if errors:
            raise SomeFailed(errors)

    def _message(self, event: Event[msgspec.Raw]) -> "Message":
        from pika import BasicProperties

        from fanline.amqp.publisher import Message

        properties = BasicProperties(
            content_type="application/json",
            content_encoding="utf-8",
            delivery_mode=2,
            message_id=event.event_id,
            type=event.event_type,
            timestamp=max(int(event.occurred_at.timestamp()), 0),
            headers={**tracing.current_headers(), **event.headers},
        )
        return Message(self.exchange, event.event_type, bytes(event.data), properties=properties)
