"""Events from and to other services, and from plain exchanges. It all runs in the relay."""
