"""fanline as a Django app: put "fanline.django" in INSTALLED_APPS."""

from typing import Any


def __getattr__(name: str) -> Any:
    """On first use, since it needs Django's tasks and every worker loads this package."""
    if name == "TaskBackend":
        from fanline.django.backend import TaskBackend

        return TaskBackend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
