"""Bounds the memory of bodies that wait. RabbitMQ's prefetch counts messages, and not bytes."""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import NamedTuple

MEMORY_BYTES = 8 * 1024 * 1024
# Together they stay within the 64 MiB that a container's temporary directory often has.
_FILE_BYTES = 8 * 1024 * 1024
_MOST_FILES = 6


class _File:
    """A nameless file, gone when no body refers to it or the process ends."""

    def __init__(self) -> None:
        self.stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.stream.close)


class OnDisk(NamedTuple):
    file: _File
    offset: int
    size: int


class Spool:
    def __init__(self) -> None:
        self._in_memory = 0
        self._file: _File | None = None
        self._files: weakref.WeakSet[_File] = weakref.WeakSet()

    @property
    def is_full(self) -> bool:
        """The disk has had no room for a body, so the caller should take in less."""
        return self._in_memory > MEMORY_BYTES

    def put(self, body: bytes) -> bytes | OnDisk:
        """Returns what to keep in place of the body, and to hand to `take` once."""
        if self._in_memory + len(body) > MEMORY_BYTES and len(body) <= _FILE_BYTES:
            with suppress(OSError):
                if kept := self._write(body):
                    return kept
        self._in_memory += len(body)
        return body

    def take(self, kept: bytes | OnDisk) -> bytes:
        if isinstance(kept, OnDisk):
            return os.pread(kept.file.stream.fileno(), kept.size, kept.offset)
        self._in_memory -= len(kept)
        return kept

    def _write(self, body: bytes) -> OnDisk | None:
        if self._file is None or self._file.stream.tell() + len(body) > _FILE_BYTES:
            self._file = None
            if len(self._files) >= _MOST_FILES:
                return None
            self._file = _File()
            self._files.add(self._file)
        offset = self._file.stream.tell()
        is_whole = self._file.stream.write(body) == len(body)
        return OnDisk(self._file, offset, len(body)) if is_whole else None
