"""The schema as numbered SQL files, and their runner."""
