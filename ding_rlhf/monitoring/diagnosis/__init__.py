"""Signs of trouble in a run's metrics. Nothing here imports torch."""
