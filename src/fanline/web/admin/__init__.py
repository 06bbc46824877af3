"""The admin API. Its routes parse, call the functions that the CLI calls, and answer in JSON."""
