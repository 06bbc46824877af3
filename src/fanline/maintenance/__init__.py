"""What keeps an installation well: audit, expiry, monitor, alerts and the operator's controls."""
