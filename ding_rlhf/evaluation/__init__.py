"""What scored samples add up to, and the files that hold them. Nothing here imports torch."""

from ding_rlhf.evaluation.statistics import best_at_k, pass_at_k
from ding_rlhf.evaluation.summary import paired_difference, summarize

__all__ = ["best_at_k", "paired_difference", "pass_at_k", "summarize"]
