"""Makes untrusted text fit for PostgreSQL, an AMQP header or a terminal."""

import re

_CUT_MARK = "… [cut]"
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)[^\s/]{1,512}@")
# Control characters move the cursor, and bidirectional marks reorder what a person reads.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out what a terminal would obey and PostgreSQL would refuse. Keeps tabs and lines."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text)


def clip(text: str, limit: int, *, keep_end: bool = False) -> str:
    """Printable text of at most `limit` bytes, with no URL's password, marked if it was cut."""
    # The margin lets a password that straddles the cut be recognised.
    margin = limit + 1024
    encoded = printable(without_passwords(text[-margin:] if keep_end else text[:margin])).encode()
    if len(encoded) <= limit and len(text) <= margin:
        return encoded.decode()
    room = limit - len(_CUT_MARK.encode())
    if keep_end:
        return _CUT_MARK + encoded[-room:].decode(errors="ignore")
    return encoded[:room].decode(errors="ignore") + _CUT_MARK


def one_line(text: object, limit: int = 300) -> str:
    return clip(" ".join(str(text)[: limit * 4].split()), limit)
