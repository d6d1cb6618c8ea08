"""The files of a run's folder: their names, and how they are locked, written and read."""
