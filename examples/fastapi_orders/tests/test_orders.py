import asyncio

import pytest
from fanline.testing import make_event, run_event
from fastapi.testclient import TestClient


@pytest.fixture(scope="session")
def client(fanline_database):
    """The engine reads FANLINE_DATABASE_URL, so it is imported after the fixture has set it."""
    from api import app
    from models import create_tables

    asyncio.run(create_tables())
    with TestClient(app) as client:
        yield client


def test_every_order_is_billed_and_mailed_once(client, fanline_flow, tmp_path, monkeypatch):
    monkeypatch.setenv("MAIL_DIRECTORY", str(tmp_path))
    for currency in ("EUR", "CHF"):
        order = {"email": "ada@example.com", "total": "10.50", "currency": currency}
        assert client.post("/orders", json=order).status_code == 201

    fanline_flow.drain()
    [letter] = fanline_flow.dead_letters()
    assert (letter.consumer, letter.error) == ("billing", "There is no rate for CHF.")

    assert client.put("/rates/CHF", params={"euros": "1.2"}).status_code == 204
    fanline_flow.replay()
    assert fanline_flow.dead_letters() == []
    sent = sorted(file.read_text().splitlines()[-1] for file in tmp_path.iterdir())
    assert sent == ["Please pay 10.50 EUR.", "Please pay 12.60 EUR."]


def test_an_invoice_without_an_address_is_not_retried(fanline_database):
    from consumers import mail

    result = run_event(mail, make_event("invoice.issued", {"euros": "1.00"}))
    assert (result.outcome, result.reason) == ("dead", "invalid_data")
