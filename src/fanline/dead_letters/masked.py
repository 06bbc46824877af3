"""A letter as a person is shown it: without the values of sensitive fields and headers."""

import msgspec

from fanline.dead_letters.bodies import PREVIEW_BYTES, indented
from fanline.dead_letters.browse import Details
from fanline.masking import Masks


def masked(letter: Details, masks: Masks) -> Details:
    """It is for showing only: `body_chunks` needs the letter as it was read."""
    headers, history = map(msgspec.json.decode, (letter.headers, letter.history))
    hide = masks.hiding([(letter.head, headers)])
    # Celery repeats a task's arguments in a header, and other frameworks put the error into one.
    headers = {k: hide(v) if isinstance(v, str) else v for k, v in headers.items()}
    for failure in history:
        failure["error"] = hide(failure["error"])
    return msgspec.structs.replace(
        letter,
        head=shown_body(letter.head, masks),
        headers=msgspec.Raw(msgspec.json.encode(masks.in_fields(headers))),
        history=msgspec.Raw(msgspec.json.encode(history)),
        error=hide(letter.error),
        traceback=hide(letter.traceback),
    )


def preview(head: bytes, is_whole: bool) -> str:
    """Of a masked body."""
    return (indented(head) if is_whole else head[:PREVIEW_BYTES]).decode(errors="backslashreplace")


def shown_body(body: bytes, masks: Masks) -> bytes:
    """What is no JSON at all may be a form or a log line, and is masked as text."""
    if body.lstrip()[:1] in (b"{", b"[") or not masks.may_be_in(body):
        return masks.in_body(body)
    return masks.in_text(body.decode("latin-1")).encode("latin-1")
