"""Stands in for the bank, the restaurants and the search engine: each call is a line in a file."""

import os
from pathlib import Path

from fanline import Permanent


def call(*words):
    with Path(os.environ.get("OUTSIDE_LOG", "outside.log")).open("a") as log:
        log.write(" ".join(map(str, words)) + "\n")


def charge(card, cents, idempotency_key):
    if card == "declined":
        raise Permanent("The card was declined.")
    call("charge", cents)
    return f"charge-{idempotency_key}"


def tell(restaurant, order):
    if restaurant == "closed":
        raise Permanent("The restaurant has removed its webhook.")
    call("tell", restaurant, order)
