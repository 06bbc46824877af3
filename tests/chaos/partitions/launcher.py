"""The `fanline` command or a writer, with its host's clock and any planted bug."""

import asyncio
import os
import sys
import threading
import time
from pathlib import Path

import time_machine

from fanline.cli.app import main
from tests.chaos.bugs import BUGS
from tests.chaos.partitions.hosts import CLOCK_FILE


def follow_clock():
    ahead, true_start = 0.0, time.time() - time.monotonic()
    while True:
        if (wanted := float(Path(CLOCK_FILE).read_text() or ahead)) != ahead:
            time_machine.travel(true_start + time.monotonic() + (ahead := wanted)).start()
        time.sleep(1)


def use_migrations_in(directory):
    from fanline.migrations import runner

    object.__setattr__(runner.PIPELINE, "migrations", Path(directory))


if __name__ == "__main__":
    threading.Thread(target=follow_clock, daemon=True).start()
    if bug := os.environ["CHAOS_BUG"]:
        BUGS[bug]()
    if directory := os.environ.get("CHAOS_MIGRATIONS"):
        use_migrations_in(directory)
    if sys.argv[1] == "write":
        from tests.chaos.partitions.writer import write

        asyncio.run(write())
    else:
        main()
