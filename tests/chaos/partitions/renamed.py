"""The consumer that is renamed again and again."""

import os

from fanline import Consumer
from tests.chaos.partitions.workload import note_effects

copier = Consumer(os.environ["CHAOS_COPIER"])


@copier.transactional("entry.booked")
async def copy(events, db):
    if any(event.data["kind"] == "flaky" and event.attempt == 1 for event in events):
        raise ValueError("It fails once.")
    await note_effects(db, "copier", events)
