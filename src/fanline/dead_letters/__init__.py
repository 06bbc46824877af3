"""Dead letters: archive them from the broker, browse them in SQL, mend, replay or discard them."""

from fanline.dead_letters.actions import RecordedAction, current_user, recent_actions
from fanline.dead_letters.archiver import catch_up, drain, run_archiver
from fanline.dead_letters.browse import Group, Letter, count, groups, page, pages
from fanline.dead_letters.details import Details, body_chunks, details, snapshot
from fanline.dead_letters.editing import edit, editable_body, patch, restore
from fanline.dead_letters.export import export
from fanline.dead_letters.replaying import Replay, ReplayOptions, replay
from fanline.dead_letters.resolving import discard, expire, purge
from fanline.dead_letters.selection import Selection, moment, pinned, require_known

__all__ = [
    "Details",
    "Group",
    "Letter",
    "RecordedAction",
    "Replay",
    "ReplayOptions",
    "Selection",
    "body_chunks",
    "catch_up",
    "count",
    "current_user",
    "details",
    "discard",
    "drain",
    "edit",
    "editable_body",
    "expire",
    "export",
    "groups",
    "moment",
    "page",
    "pages",
    "patch",
    "pinned",
    "purge",
    "recent_actions",
    "replay",
    "require_known",
    "restore",
    "run_archiver",
    "snapshot",
]
