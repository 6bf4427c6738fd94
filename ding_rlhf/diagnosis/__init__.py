"""Reads signs of trouble from a run's metrics."""
