"""The soak sees a wrong effect, and tells growth from the rise and fall of expiry."""

import pytest

from benchmarks.ledger import Ledger
from benchmarks.soak import Sample, growth


@pytest.mark.parametrize(
    ("applied", "balances"),
    [
        ([4, 3, 2, 1], True),
        ([1, 2, 3], False),
        ([1, 2, 3, 4, 4], False),
        ([1, 2, 2, 4], False),
        ([2, 2, 3, 3], False),
    ],
)
def test_a_lost_event_shows_even_beside_a_doubled_one(applied, balances):
    ledger = Ledger(4, len(applied), sum(applied), sum(n * n for n in applied))
    assert ledger.balances is balances


def test_only_what_keeps_growing_is_a_miss():
    samples = [
        Sample(
            seconds=n,
            emitted=n,
            lag=0.1 + n / 50,
            memory={"relay": 80, "worker": 80 + n},
            servers={},
            tables={"inbox": 500 + 200 * (n % 5), "event_log": 500 + 10 * n, "marks": n / 10},
            concerns=[],
        )
        for n in range(30)
    ]
    missed = [figure.name.partition(":")[0] for figure in growth(samples) if figure.missed]
    assert missed == ["lag", "worker", "event_log"]
