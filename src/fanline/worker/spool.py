"""Bounds the memory of bodies that wait. RabbitMQ's prefetch counts messages, and not bytes."""

import os
import tempfile
import weakref
from typing import NamedTuple

from fanline.errors import ServerAway

_MEMORY_BYTES = 8 * 1024 * 1024
_FILE_BYTES = 64 * 1024 * 1024


class _File:
    """A nameless file, gone when no body refers to it or the process ends."""

    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.stream.close)


class OnDisk(NamedTuple):
    file: _File
    offset: int
    size: int


class Spool:
    def __init__(self) -> None:
        self._in_memory = 0
        self._file: _File | None = None

    def put(self, body: bytes) -> bytes | OnDisk:
        """Returns what to keep in place of the body, and to hand to `take` once."""
        if self._in_memory + len(body) <= _MEMORY_BYTES:
            self._in_memory += len(body)
            return body
        try:
            if self._file is None or self._file.stream.tell() > _FILE_BYTES:
                self._file = _File()
            offset = self._file.stream.tell()
            self._file.stream.write(body)
            self._file.stream.flush()
        except OSError as error:
            raise ServerAway(
                f"Cannot write a temporary file: {error}. Make room in TMPDIR."
            ) from error
        return OnDisk(self._file, offset, len(body))

    def take(self, kept: bytes | OnDisk) -> bytes:
        if isinstance(kept, OnDisk):
            return os.pread(kept.file.stream.fileno(), kept.size, kept.offset)
        self._in_memory -= len(kept)
        return kept
