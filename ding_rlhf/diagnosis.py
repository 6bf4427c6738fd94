"""Reads signs of trouble from a run's metrics."""

from ding_rlhf.monitoring.diagnosis.monitor import Finding, Monitor, diagnose
from ding_rlhf.monitoring.diagnosis.signs import WarningName

__all__ = ["Finding", "Monitor", "WarningName", "diagnose"]
