"""The shop's web process. It places orders until the file `closed` exists. An error ends it."""

import os
import time
from itertools import count
from pathlib import Path

import psycopg

from fanline import emit

# A migration may make a writer wait, but not for long.
with psycopg.connect(
    os.environ["FANLINE_DATABASE_URL"], autocommit=True, options="-c lock_timeout=5s"
) as db:
    for number in count():
        if Path("closed").exists():
            break
        with db.transaction(force_rollback=number % 10 == 9):
            event_id = emit(db, "order.placed", {"total": "1"}, vip=number % 7 == 0)
            db.execute("INSERT INTO orders VALUES (%s)", [event_id])
        time.sleep(0.02)
