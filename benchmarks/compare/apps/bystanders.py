"""`light`, and nine consumers of types that nobody emits."""

from benchmarks.compare.apps.counters import add
from fanline import Consumer


def _counting(name: str, event_type: str) -> Consumer:
    consumer = Consumer(name)
    consumer.transactional(event_type)(add)
    return consumer


light = _counting("light", "counted")
one, two, three, four, five, six, seven, eight, nine = (
    _counting(f"bystander{n}", f"other{n}") for n in range(1, 10)
)
