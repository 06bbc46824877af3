"""The demo's FANLINE_APP: the post service's consumers, with a bug in the timeline's handler.

Only the demo's own processes import it. They run in a directory that has `faults.json`.
"""

import json
from pathlib import Path

from fanline import Event
from fanline.consumers.analytics import analytics
from fanline.consumers.push import push
from fanline.consumers.timeline import Post, fan_out, timeline
from fanline.postgres.database import Connection

__all__ = ["analytics", "push", "timeline"]

_flaky, _doomed = map(frozenset, json.loads(Path("faults.json").read_text()))
_real = timeline.handlers.pop("post.created")


@timeline.transactional("post.created", data=Post, batch_size=_real.capacity)
async def fail_or_fan_out(events: list[Event[Post]], db: Connection) -> None:
    for event in events:
        post_id = int(event.data.post_id)
        if post_id in _flaky and event.attempt == 1:
            raise RuntimeError("The demo fails this post once.")
        if post_id in _doomed and not Path("mended").exists():
            raise RuntimeError("The demo fails this post until its bug is mended.")
    await fan_out(events, db)
