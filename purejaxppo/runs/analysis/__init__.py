"""What a run's agents score, and what its metrics say."""
