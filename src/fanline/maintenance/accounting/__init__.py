"""Says where events are: all of a consumer's (audit), or one in every consumer (trace)."""

from fanline.maintenance.accounting.auditing import Account, audit, audit_and_repair
from fanline.maintenance.accounting.tracing import UnknownEvent, trace

__all__ = ["Account", "UnknownEvent", "audit", "audit_and_repair", "trace"]
