import pytest

from fanline.outbox_relay.accounting import observing
from tests.worker.conftest import shop  # noqa: F401


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(observing, "SECONDS_APART", 0.1)
