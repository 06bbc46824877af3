"""Tests a handler without a broker, through the worker's own decoder and decision."""

from fanline.testing.events import Emitted, emitted, emitted_async, make_event
from fanline.testing.flow import DeadLetter, Flow
from fanline.testing.running import Result, run_batch, run_batch_async, run_event, run_event_async

__all__ = [
    "DeadLetter",
    "Emitted",
    "Flow",
    "Result",
    "emitted",
    "emitted_async",
    "make_event",
    "run_batch",
    "run_batch_async",
    "run_event",
    "run_event_async",
]
