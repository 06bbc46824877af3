"""Runs the container tests and the compose file where there is no Docker and no image registry."""
