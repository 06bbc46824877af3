"""Makes a long-running process observable, as far as its settings ask."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from fanline.observability import exporting, family
from fanline.observability.endpoints import listening
from fanline.observability.exposition import scrape
from fanline.observability.settings import MetricsSettings
from fanline.settings import Settings

_PARENTS = ("up", "autoscale")
_WITH_INSTALLATION = ("scheduler", *_PARENTS)


@contextmanager
def observed(settings: Settings, name: str) -> Iterator[None]:
    own = MetricsSettings.load()
    with ExitStack() as stack:
        if name not in _PARENTS and exporting.is_wanted():
            stack.enter_context(exporting.exporting(name))
        children = stack.enter_context(family.as_parent()) if name in _PARENTS else None
        if directory := children or own.metrics_directory:
            stack.enter_context(family.as_child(directory, name))
        if own.metrics_port is not None and name != "serve" and not own.metrics_directory:
            installation = name in _WITH_INSTALLATION
            body = partial(scrape, settings, installation=installation, children=children)
            stack.enter_context(listening(settings, own.metrics_host, own.metrics_port, body))
        yield
