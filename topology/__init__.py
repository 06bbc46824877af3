"""The broker: its exchanges, queues and bindings, and the one confirming publisher."""
