"""Writes until SIGTERM, and records what it was told of each commit."""

import asyncio
import os
import signal
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random

import psycopg

from tests.chaos.partitions.workload import Transaction

RECORD_FILE = "commits.txt"
HURRY_FILE = "../hurry"
"""It exists while faults begin, so that they meet much work in flight."""
_PAUSE_SECONDS, _CALM_PAUSES = 0.2, 10
_CONNECTION = {
    "target_session_attrs": "read-write",
    "connect_timeout": 2,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
    # A writer that is cut off must not keep its keys locked.
    "options": "-c idle_in_transaction_session_timeout=15s",
}


def connect(url):
    return psycopg.AsyncConnection.connect(url, **_CONNECTION)


async def transact(db, name, record_file, fill, *, roll_back=False):
    """Returns if the outcome is known, and otherwise raises."""
    outcome = "refused"
    try:
        await fill(Transaction(db, name))
        if roll_back:
            return await db.rollback()
        outcome = "unknown"
        await db.commit()
        outcome = "confirmed"
    finally:
        with record_file.open("a") as record:
            print(name, outcome, file=record)


async def write():
    host, stop = Path.cwd().name, asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    random, timers, numbers = Random(f"{os.environ['CHAOS_SEED']} {host}"), deque(maxlen=3), count()
    while not stop.is_set():
        with suppress(psycopg.Error):
            async with await connect(os.environ["FANLINE_DATABASE_URL"]) as db:
                while not stop.is_set():
                    await transact(
                        db,
                        f"{host}-{next(numbers)}",
                        Path(RECORD_FILE),
                        lambda transaction: transaction.at_random(random, timers),
                        roll_back=random.random() < 0.05,
                    )
                    await _pause(random)
        await _pause(random)


async def _pause(random):
    seconds = random.uniform(0, 2 * _PAUSE_SECONDS)
    for _ in range(_CALM_PAUSES):
        await asyncio.sleep(seconds)
        if os.access(HURRY_FILE, os.F_OK):
            return
