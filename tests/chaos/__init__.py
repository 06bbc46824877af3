"""`make chaos`: real processes and servers under seeded faults, checked against its own record."""
