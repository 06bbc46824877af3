"""Seeded variants of a good message: one odd value at a time, and then damaged bytes."""

import json
from random import Random

ODD_VALUES = [
    *map(
        json.dumps, [None, True, 0, -1, 1.5, 2**31, 2**63 - 1, 2**63, 10**30, [], {}, [[]], [None]]
    ),
    *map(json.dumps, ["", " ", "a\0", "\ud800", "é" * 255, "x" * 3000, "a from b", "%s'\\", "/"]),
    *map(json.dumps, ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"]),
    *map(json.dumps, ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z", "2030-01-01T00:00:00"]),
    '{"\\u0000": "\\u0000"}',
    json.dumps({"x" * 300: "y", "CC": "a", "fanline-journey": "7"}),
    "1e999999",
    "9" * 5000,
    "[" * 900 + "]" * 900,
    "[" * 20_000 + "]" * 20_000,
]
_MARK = "\0mark"


def variants(document, damaged=0):
    """Yields bodies."""
    for marked in _with_each_part_marked(document):
        text = json.dumps(marked)
        yield from (text.replace(json.dumps(_MARK), odd).encode() for odd in ODD_VALUES)
    random, body = Random(1), json.dumps(document).encode()
    for _ in range(damaged):
        start = random.randrange(len(body))
        end = start + random.choice([0, 1, 5, len(body)])
        yield body[:start] + random.randbytes(random.randrange(3)) + body[end:]


def _with_each_part_marked(value):
    yield _MARK
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from (value | {name: marked} for marked in _with_each_part_marked(inner))
            yield {_MARK if other == name else other: each for other, each in value.items()}
    elif isinstance(value, list) and value:
        yield from ([marked, *value[1:]] for marked in _with_each_part_marked(value[0]))
