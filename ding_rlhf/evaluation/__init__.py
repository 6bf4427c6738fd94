"""Statistics of scored samples: mean@N, pass@k, best@k and accuracy, with 95% intervals. Nothing here imports torch.

Sampling and scoring are in `middleware/evaluator.py`, and the files of an evaluation in `run/evaluation.py`.
"""

from ding_rlhf.evaluation.statistics import best_at_k, pass_at_k
from ding_rlhf.evaluation.summary import paired_difference, summarize

__all__ = ["best_at_k", "paired_difference", "pass_at_k", "summarize"]
