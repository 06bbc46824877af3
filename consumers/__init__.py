"""The worker, and the consumers that ship with fanline."""
