"""The reward for GSM8K: whether an answer's final number is right, as math-verify judges it."""

from __future__ import annotations

import re
import threading
from typing import Any

from ding_rlhf import require_extra

require_extra("math", "The gsm8k task")

_MARK = re.compile(r"####|\\boxed\{")
_DECIMAL = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,)\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_SIGN = r"(?<![\w)])[-\N{MINUS SIGN}]\\?\$?"  # a dash right after a digit or a word is a subtraction or a hyphen
_NUMBER = re.compile(
    rf"(?:{_SIGN})?(?:\d*\\[dt]?frac\{{[^{{}}]*\}}\{{[^{{}}]*\}}|{_DECIMAL}(?:/{_DECIMAL}|\^\{{-?\d+\}}|\^\d+)?)"
)
_UNIT = re.compile(r"(?<=\d) [a-zA-Z ]{2,}(?=\})")  # as in \boxed{18 eggs}, which LaTeX reads as a product


def _time_limit() -> int | None:
    """Return math-verify's time limit in seconds. It works by a signal, which only the main thread may set."""
    return 5 if threading.current_thread() is threading.main_thread() else None


def final_number(text: str) -> list[Any]:
    """Parse the last `\\boxed{}`, or the first number after the last `####`, or the last number. [] if none."""
    from math_verify import LatexExtractionConfig, parse  # late: it takes a second to import

    marks = _MARK.findall(text)
    rest = _MARK.split(text)[-1]
    if marks and marks[-1] != "####":
        boxed = _UNIT.sub("", rest)
    elif numbers := _NUMBER.findall(rest):
        boxed = numbers[0 if marks else -1].replace("\\$", "").replace("$", "") + "}"
    else:
        return []
    latex = "\\boxed{" + boxed.replace("\\,", "").replace("\N{MINUS SIGN}", "-")
    in_the_box = [LatexExtractionConfig(boxed_match_priority=0)]
    return list(parse(latex, in_the_box, "no_fallback", "first_match", _time_limit()))


def correct(response: str, ground_truth: str | float) -> dict[str, float]:
    """Score 1 for the right final number, and else 0. `has_number` is logged as a metric."""
    from math_verify import verify

    given, wanted = final_number(response), final_number(str(ground_truth))
    if not wanted:
        raise ValueError(f"the ground truth {ground_truth!r} holds no number")
    return {"score": float(verify(wanted, given, timeout_seconds=_time_limit())), "has_number": float(bool(given))}
