"""Evaluating a run's agents, and diagnosing its metrics."""
