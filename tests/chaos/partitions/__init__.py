"""`make chaos ARGS=--partitions`: two services on replicated servers, in a network that fails."""
