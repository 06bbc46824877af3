"""The demo's FANLINE_APP: the built-in consumers, with a bug planted in the timeline's handler.

Only the demo's own workers import it. They run in a directory that has the two files.
"""

import json
from pathlib import Path

from fanline import Event
from fanline.consumers.analytics import analytics
from fanline.consumers.push import push
from fanline.consumers.timeline import timeline
from fanline.consumers.timeline.handlers import Post, fan_out
from fanline.postgres.database import Connection
from fanline.producers.demo.faults import FAULTS_FILE, MENDED_FILE

__all__ = ["analytics", "push", "timeline"]

_faults = json.loads(Path(FAULTS_FILE).read_text())
_flaky, _doomed = frozenset(_faults["flaky"]), frozenset(_faults["doomed"])
_real = timeline.handlers.pop("post.created")


@timeline.transactional("post.created", data=Post, batch_size=_real.capacity)
async def fail_or_fan_out(events: list[Event[Post]], db: Connection) -> None:
    for event in events:
        post_id = int(event.data.post_id)
        if post_id in _flaky and event.attempt == 1:
            raise RuntimeError("The demo fails this post once.")
        if post_id in _doomed and not Path(MENDED_FILE).exists():
            raise RuntimeError("The demo fails this post until its bug is mended.")
    await fan_out(events, db)
