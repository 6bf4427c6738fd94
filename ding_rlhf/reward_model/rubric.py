"""What a judge is asked, and how its verdict is read."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Collection
from typing import Any

from ding_rlhf.data.messages import Messages
from ding_rlhf.errors import InputError, suggestion
from ding_rlhf.reward_model.arguments import MISSING, Answer, has_column, row_value
from ding_rlhf.reward_model.base import ScoringError

_FIELD = re.compile(r"\{\{(\w+)\}\}|\{([^\W\d]\w*)\}")  # other braces, such as an example's JSON, are plain text
_OWN_FIELDS = ("prompt", "response", "turns")
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)"
_NOT_AFTER = "".join(rf"(?<!\b{word} )" for word in ("max", "maximum", "min", "minimum", "possible", "confidence"))
_WORD = rf"""(?<![a-z])(?:(?<=final_)|(?<![a-z]_)){_NOT_AFTER}(?:score|rating)[*_"' ]*"""
_LABEL = re.compile(rf"{_WORD}[:=]|<score>|\[\[(?=\s*[-+.\d])", re.IGNORECASE)
_IN_PROSE = re.compile(rf"{_WORD}\bis\b(?=[*_ ]*[-+.\d])", re.IGNORECASE)  # counts only where there is no label
_VALUE = re.compile(rf"""[\s*_"'\[]*+({_NUMBER})[*_]*+(?: *(?:/|out of) *({_NUMBER}))?""")
_UNCLEAR = re.compile(r"[,.]\d|e[-+]?\d| *%| *(?:-|\N{EN DASH}|to|or) *\d")  # 7,5 or 1e3 or 70% or 7-8


class VerdictError(ScoringError):
    """A judge's verdict gives no score."""


def omits_score(verdict: str) -> bool:
    """Whether it does not even try to give one."""
    said = _said(verdict)
    return not (_labels(said) or _VALUE.fullmatch(said.rstrip(".")) or "<think>" in said)


def _labels(said: str) -> list[re.Match[str]]:
    return list(_LABEL.finditer(said)) or list(_IN_PROSE.finditer(said))


def _said(verdict: str) -> str:
    return verdict.rpartition("</think>")[2].strip()


class Rubric:
    """`{prompt}`, `{response}`, `{turns}` and `{a_column}` are filled in. A text that shows no answer gets it after."""

    def __init__(self, text: str, scale: tuple[float, float]) -> None:
        if not text.strip():
            raise InputError("The rubric is empty.")
        if len(scale) != 2 or not -math.inf < scale[0] < scale[1] < math.inf:
            raise InputError(f"scale must be the lowest score and then the highest, but is {list(scale)}.")
        self._text, (self._low, self._high) = text.strip(), scale
        self._fields = [name for _, name in _FIELD.findall(text) if name]

    def check_columns(self, columns: Collection[str], source: str) -> None:
        for name in self._fields:
            if name not in _OWN_FIELDS and not has_column(columns, name):
                raise InputError(
                    f"The rubric asks for {{{name}}}, which is not a column of {source}. "
                    f"{suggestion(name, [*_OWN_FIELDS, *map(str, columns)])}"
                )

    def question(self, answer: Answer) -> str:
        own = {"prompt": _conversation(answer.asked), "response": answer.response, "turns": _conversation(answer.reply)}

        def fill(match: re.Match[str]) -> str:
            if match[1]:
                return f"{{{match[1]}}}"
            value = own[match[2]] if match[2] in own else row_value(answer.row, match[2])
            if value is MISSING or value is None:
                raise InputError(f"{answer.origin}: there is no '{match[2]}' for the rubric.")
            return _as_text(value)

        parts = [_FIELD.sub(fill, self._text)]
        if "response" not in self._fields and "turns" not in self._fields:
            parts += [_fenced(name, own[name]) for name in ("prompt", "response") if name not in self._fields]
        ending = f"End with a line of the form 'Score: N', where N is a number from {self._low:g} to {self._high:g}."
        return "\n\n".join([*parts, ending])

    def score(self, verdict: str) -> float:
        """The last score that the verdict states. An earlier one may be a draft, or quoted from the answer."""
        said = _said(verdict)
        labels = _labels(said)
        found = _VALUE.match(said, labels[-1].end()) if labels else _VALUE.fullmatch(said.rstrip("."))
        if found is None or "<think>" in said:
            raise VerdictError("the verdict states no score")
        if _UNCLEAR.match(said, found.end()):
            raise VerdictError("the verdict's score is not one plain number")
        if not self._low <= float(found[1]) <= self._high or float(found[2] or self._high) != self._high:
            raise VerdictError(f"the verdict's score is not on the `scale` from {self._low:g} to {self._high:g}")
        return float(found[1])


def _conversation(messages: Messages) -> str:
    if len(messages) == 1 and not messages[0].get("tool_calls"):
        return str(messages[0].get("content") or "")
    said = (" ".join(_as_text(m[key]) for key in ("content", "tool_calls") if m.get(key)) for m in messages)
    return "\n\n".join(f"{message['role']}: {text}" for message, text in zip(messages, said, strict=True))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _fenced(name: str, text: str) -> str:
    """In tags that the text does not hold, so that it cannot close them and speak as the rubric."""
    tags = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(1)))
    tag = next(tag for tag in tags if f"</{tag}" not in text.lower())
    return f"<{tag}>\n{text}\n</{tag}>"
