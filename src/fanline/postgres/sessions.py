"""The state of a PostgreSQL session: what fanline's own need, and what a handler may leave."""

import re

OWN_SETTINGS = {
    "default_transaction_isolation": "read committed",
    "default_transaction_deferrable": "off",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "DateStyle": "ISO, MDY",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "transform_null_equals": "off",
}
"""Whatever defaults the database or the role has. fanline keeps its own deadlines."""

GIVING_UP_ON_THE_HOST = {
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
"""By default PostgreSQL keeps the locks of a host that has vanished for two hours.

A handler's transaction has only the keepalives, from `open_batch`: it may read a result slowly.
"""

RESET = (
    "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; UNLISTEN *; "
    "DISCARD TEMP; DISCARD SEQUENCES; SELECT pg_advisory_unlock_all()"
)
"""DISCARD ALL, but it keeps the plans, and may share a round trip."""

_OUTLASTS_A_TRANSACTION = re.compile(
    r"(?:\A|;)(?:\s|--.*+|/\*(?s:.*?)\*/)*+(?:SET\s++(?!LOCAL\b|TRANSACTION\b|CONSTRAINTS\b)"
    r"|RESET\s|LISTEN\s|PREPARE\s|CREATE\s+(?:LOCAL\s+|GLOBAL\s+)?TEMP)"
    r"|\bINTO\s+TEMP(?:ORARY)?\s|\bpg_(?:try_)?advisory_lock"
    r"|\bset_config\s*\((?!(?:(?!set_config)[^;]){0,500}?,\s*true\s*\))",
    re.IGNORECASE,
)


def changes_the_session(statement: object) -> bool:
    """For an app's own connections, where a reset would undo how the app has set them up."""
    text = statement.decode("latin-1") if isinstance(statement, bytes) else str(statement)
    return _OUTLASTS_A_TRANSACTION.search(text[:10_000]) is not None
