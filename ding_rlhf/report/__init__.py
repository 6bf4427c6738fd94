"""Draws runs as one self-contained page. Nothing here imports torch or loads a model."""

from ding_rlhf.report.page import write_report

__all__ = ["write_report"]
