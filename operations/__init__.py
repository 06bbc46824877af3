"""What an operator runs: the CLI and everything behind it."""
