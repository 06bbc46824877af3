import os
from decimal import Decimal

import django
import pytest
from django.core.management import call_command
from django.test import Client


@pytest.fixture(scope="session", autouse=True)
def project(fanline_database):
    """The settings read FANLINE_DATABASE_URL, so Django is set up after the fixture has set it."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    django.setup()
    call_command("migrate", verbosity=0)


def test_every_order_is_billed_and_mailed_once(fanline_flow, tmp_path, monkeypatch):
    from shop.models import Invoice, Rate

    monkeypatch.setenv("MAIL_DIRECTORY", str(tmp_path))
    client = Client(SERVER_NAME="localhost")
    for currency in ("EUR", "CHF"):
        order = {"email": "ada@example.com", "total": "10.50", "currency": currency}
        assert client.post("/orders", order).status_code == 201

    fanline_flow.drain()
    assert [invoice.euros for invoice in Invoice.objects.all()] == [Decimal("10.50")]
    [letter] = fanline_flow.dead_letters()
    assert (letter.consumer, letter.error) == ("billing", "There is no rate for CHF.")

    Rate.objects.create(currency="CHF", euros="1.2")
    fanline_flow.replay()
    assert fanline_flow.dead_letters() == []
    sent = "".join(file.read_text() for file in tmp_path.iterdir())
    assert (sent.count("10.50 EUR"), sent.count("12.60 EUR")) == (1, 1)
