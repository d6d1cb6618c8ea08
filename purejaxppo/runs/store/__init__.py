"""A run's files: how they are named, locked, written and read."""
