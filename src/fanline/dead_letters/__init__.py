"""Dead letters: archive them from the broker, browse them in SQL, mend, replay or discard them."""

from fanline.dead_letters.archiver import archive_queue, catch_up, run_archiver
from fanline.dead_letters.browse import Details, count, details, groups, page, snapshot
from fanline.dead_letters.editing import edit, patch, restore
from fanline.dead_letters.export import export
from fanline.dead_letters.replay_run import Replay, ReplayOptions
from fanline.dead_letters.replaying import replay
from fanline.dead_letters.resolving import discard, purge
from fanline.dead_letters.selection import Selection, moment, pinned
from fanline.store.dead_letter_actions import current_user
from fanline.store.dead_letters import expire

__all__ = [
    "Details",
    "Replay",
    "ReplayOptions",
    "Selection",
    "archive_queue",
    "catch_up",
    "count",
    "current_user",
    "details",
    "discard",
    "edit",
    "expire",
    "export",
    "groups",
    "moment",
    "page",
    "patch",
    "pinned",
    "purge",
    "replay",
    "restore",
    "run_archiver",
    "snapshot",
]
