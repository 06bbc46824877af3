"""The `fanline` command. It parses, calls a function of another package, and prints."""
