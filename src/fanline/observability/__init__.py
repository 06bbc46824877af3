"""What a process tells of itself: health, Prometheus metrics and traces."""
