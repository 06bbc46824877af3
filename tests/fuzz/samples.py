"""A good message of each kind, with every field."""

AT = "2030-01-01T00:00:00Z"
ENVELOPE = {
    "event_id": "ID",
    "event_type": "own.event",
    "occurred_at": AT,
    "data": {"n": 1},
    "event_key": "ID",
    "event_seq": 1,
    "event_after": 0,
}
BY_REFERENCE = {"event_id": "ID", "event_type": "own.event", "data_ref": {"row": 1, "bytes": 7}}
PACK = {"pack": 1, "due_at": AT, "events": [ENVELOPE], "headers": {"0": {"tenant": "acme"}}}
RETRY_STATE = {
    "attempt": 2,
    "parks": 1,
    "unavailable_ms": 5,
    "batch_began": 1.5,
    "failed_at": 1.5,
    "due": 1.5,
    "failed_in": ["a"],
    "history": [{"attempt": 1, "at": AT, "error": "KeyError"}],
}
KNOCK = {"version": 1, "service": "mail"}
RECEIPT = {
    "version": 1,
    "now": AT,
    "types": {"order.paid": "2029-01-01T00:00:00Z"},
    "stored": "a",
    "idle": True,
    "ordered": True,
    "history": [{"id": "ID", "consumer": "app", "type": "order.paid", "since": AT, "until": AT}],
}
ANSWER = {"version": 1, "sending": ["order.paid"], "refused": ["a"], "served": ["b"], "waiting": 1}
PART = {"version": 1, "id": "b", "after": "a", "part": 0, "parts": 2}
PARCEL = [
    {
        "id": "ID",
        "type": "order.paid",
        "at": AT,
        "data": "{}",
        "key": "ID",
        "vip": False,
        "headers": {"tenant": "acme"},
        "consumer": "app",
    }
]
