"""Says where events are: all of a consumer's (audit), or one in every consumer (trace)."""

from operations.accounting.auditing import Account, RepairedAccount, audit, audit_and_repair
from operations.accounting.tracing import Trace, UnknownEvent, trace

__all__ = [
    "Account",
    "RepairedAccount",
    "Trace",
    "UnknownEvent",
    "audit",
    "audit_and_repair",
    "trace",
]
