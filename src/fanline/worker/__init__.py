"""The worker: it feeds events to one consumer's handlers and settles each delivery."""
