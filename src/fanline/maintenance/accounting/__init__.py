"""Says where events are: all of a consumer's (audit), or one in every consumer (trace)."""

from fanline.maintenance.accounting.auditing import (
    Account,
    RepairedAccount,
    audit,
    audit_and_repair,
)
from fanline.maintenance.accounting.tracing import Trace, UnknownEvent, trace

__all__ = [
    "Account",
    "RepairedAccount",
    "Trace",
    "UnknownEvent",
    "audit",
    "audit_and_repair",
    "trace",
]
