"""Runs fanline's processes: starts them, restarts them, and decides how many workers there are."""
