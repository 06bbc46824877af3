"""The exchanges, queues and bindings as data, and the names of them all."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fanline.amqp.entities import Arguments, Binding, Entity, Exchange, Queue
from fanline.durations import spell
from fanline.store.consumers import Registration

VIP_KEY = "vip"
COPY_KEY = "copy"
"""For other people's queues on `posts`, when the lanes get the event by another way."""
TIER_HEADER = "retry-tier"  # A headers exchange skips names that start with "x-".

QUORUM: Arguments = {
    "x-queue-type": "quorum",
    # The default of 20 would dead-letter the bystanders of a crash, and on 3.13 -1 means zero.
    "x-delivery-limit": 2_000_000_000,
}


@dataclass(frozen=True)
class Part:
    """What all consumers share, or what one of them has. Declare it in this order."""

    exchanges: list[Exchange]
    queues: list[Queue]
    bindings: list[Binding]

    @property
    def entities(self) -> list[Entity]:
        return [*self.exchanges, *self.queues]

    def without(self, left_out: Collection[tuple[str, str]]) -> "Part":
        """Leaves out queues and exchanges, given as (noun, name), and their bindings."""
        return Part(
            [each for each in self.exchanges if each.key not in left_out],
            [each for each in self.queues if each.key not in left_out],
            [each for each in self.bindings if each.ends.isdisjoint(left_out)],
        )


@dataclass(frozen=True)
class Layout:
    prefix: str = ""

    @property
    def events(self) -> str:
        return f"{self.prefix}posts"

    @property
    def dead(self) -> str:
        """The exchange for dead letters, and the queue behind it."""
        return f"{self.events}.dlq"

    @property
    def undecodable(self) -> str:
        """Takes what a client rejects from the dead-letter queue because it cannot decode it."""
        return f"{self.dead}.undecodable"

    def lanes(self, consumer: str) -> str:
        """The exchange that reaches this consumer alone."""
        return f"{self.prefix}{consumer}.lanes"

    def lane(self, consumer: str, *, vip: bool) -> str:
        return f"{self.prefix}{consumer}.{'vip' if vip else 'worker'}"

    def retry(self, consumer: str) -> str:
        return f"{self.prefix}{consumer}.retry"

    def retry_queue(self, consumer: str, delay_ms: int) -> str:
        return f"{self.retry(consumer)}.{spell(delay_ms)}"

    def owner(self, queue: str) -> tuple[str, bool] | None:
        """The consumer whose lane this queue is, and whether it is the vip one."""
        consumer, _, lane = queue.removeprefix(self.prefix).partition(".")
        return (consumer, lane == "vip") if lane in ("vip", "worker") else None

    def holding(self, queue: str) -> Queue:
        """Keeps a queue's messages while that is replaced."""
        return Queue(f"{queue}.migrating", QUORUM)

    def marker(self, name: str, value: object = "") -> Exchange:
        """Holds one fact about the broker's owner. The prefix suits the user's permissions."""
        held = {"alternate-exchange": f"{self.events}.{value}"}
        return Exchange(f"{self.events}.owner.{name}", held)

    def shortcuts(self, consumers: Iterable[str], bound: list[Binding] | None) -> list[Binding]:
        """The bindings straight from `posts` to a lane, by which an event can arrive twice.

        If the real bindings are not known, these have the keys that clients bind by default.
        """
        lanes = [self.lane(name, vip=vip) for name in consumers for vip in (True, False)]
        if bound is None:
            return [Binding(self.events, to, key=key) for to in lanes for key in ("", "#", to)]
        direct = [each for each in bound if each.source == self.events and not each.to_exchange]
        return [each for each in direct if each.destination in lanes]

    def parts(self, consumers: Iterable[Registration]) -> list[Part]:
        """What all share, and then each consumer's own."""
        own = [self.of(each.name, each.tiers_ms, broadcast=each.broadcast) for each in consumers]
        return [self.shared(), *own]

    def shared(self) -> Part:
        onward = {**_dead_lettering(""), "x-dead-letter-routing-key": self.undecodable}
        return Part(
            [Exchange(self.events), Exchange(self.dead)],
            [
                Queue(self.undecodable, QUORUM),
                Queue(self.dead, onward, self._detour(self.undecodable)),
            ],
            [Binding(self.dead, self.dead)],
        )

    def of(self, consumer: str, tiers_ms: Iterable[int], *, broadcast: bool = True) -> Part:
        lanes, retry = self.lanes(consumer), self.retry(consumer)
        vip, worker = self.lane(consumer, vip=True), self.lane(consumer, vip=False)
        # Whatever key a foreign publisher uses, its message must land in a lane.
        otherwise = f"{lanes}.normal"
        part = Part(
            [
                Exchange(otherwise),
                Exchange(lanes, {"alternate-exchange": otherwise}, "direct"),
                Exchange(retry, kind="headers"),
            ],
            [Queue(name, _dead_lettering(self.dead)) for name in (vip, worker)],
            # The relay's empty key has a binding too, as the detour costs the broker a third more.
            [Binding(lanes, vip, key=VIP_KEY), Binding(otherwise, worker), Binding(lanes, worker)],
        )
        # RabbitMQ expires only the head of a queue, so each delay has its own. An expired message
        # goes through the default exchange to the lane that its routing key names.
        for delay in sorted(tiers_ms):
            name = self.retry_queue(consumer, delay)
            arguments = {**_dead_lettering(""), "x-message-ttl": delay}
            part.queues.append(Queue(name, arguments, self._detour(vip, worker)))
            match = {"x-match": "all", TIER_HEADER: spell(delay)}
            part.bindings.append(Binding(retry, name, arguments=match))
        # The retry exchange routes nothing that lacks its header.
        part.bindings.append(Binding(lanes, retry, to_exchange=True, key=COPY_KEY))
        if broadcast:  # Last, so that no event comes in before it has somewhere to go.
            part.bindings.append(Binding(self.events, lanes, to_exchange=True))
        return part

    def _detour(self, *queues: str) -> tuple[str, tuple[str, ...]]:
        return f"{self.events}.direct", queues


def _dead_lettering(exchange: str) -> Arguments:
    # Without the last two, RabbitMQ dead-letters at most once.
    return {
        **QUORUM,
        "x-dead-letter-exchange": exchange,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
