"""Tells the workers of a consumer that run different code apart."""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

from fanline import Consumer
from fanline.django import connections as django_support


def version_of(consumer: Consumer) -> str:
    """A digest of the loaded source of the packages that have its handlers and their data types."""
    parts = [inspect.unwrap(handler.function) for handler in consumer.handlers.values()]
    parts += [inspect.unwrap(h.then.function) for h in consumer.handlers.values() if h.then]
    parts += [job.function for job in consumer.jobs.values()]
    parts += [kind for handler in consumer.handlers.values() for kind in _within(handler.data)]
    packages = {str(getattr(part, "__module__", "")).partition(".")[0] for part in parts}
    packages |= django_support.project_packages()
    packages -= {"fanline", *sys.stdlib_module_names}
    digests = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            with suppress(AttributeError, TypeError, OSError):  # It has no file.
                digests.append(hashlib.sha256(Path(str(module.__file__)).read_bytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:12]


def _within(kind: object) -> Iterator[object]:
    yield kind
    for argument in get_args(kind):
        yield from _within(argument)
