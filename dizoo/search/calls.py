"""A parser for Search-R1's way to call the search tool."""

from __future__ import annotations

import re

from ding_rlhf.tools import ToolCall, parse_hermes


def searches(text: str) -> list[ToolCall]:
    """Return the call in a turn's last `<search>query</search>`, or none if the turn ends with an answer.

    A turn without that tag may have calls in the Hermes format, which RL-Factory's prompts ask for.
    """
    if re.search(r"</answer>\W*$", text):
        return []
    before, closing, _ = text.rpartition("</search>")
    _, opening, query = before.rpartition("<search>")
    if not closing:
        return parse_hermes(text)
    if not opening or not query.strip():
        return [ToolCall("search", malformed="write <search>your query</search>")]
    return [ToolCall("search", {"query": query.strip()})]
