"""Connections to PostgreSQL: fanline's own, and those of any driver that a user has."""
