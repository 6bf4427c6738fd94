"""Showing users' and models' text in a terminal, a page or Markdown, so that it stays text and stays short."""

import re

# Control characters other than tab and line feed, bidirectional overrides, and lone surrogates.
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, width: int | None = None) -> str:
    """Return `text` on one line, cut to `width`, with every unprintable character escaped."""
    text = text if width is None or len(text) <= width else f"{text[: width - 3]}..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_controls(text: str) -> str:
    """Return all of `text`, line breaks included, with the characters that would control a terminal escaped."""
    return _TERMINAL_CONTROLS.sub(lambda found: printable(found[0]), text)


def clip(text: str, limit: int = 3000) -> str:
    """Return the text, or its two ends around a count of the characters that are left out."""
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"


def code(text: str) -> str:
    """Return text as a Markdown code span, on one line."""
    ticks, space = backticks(text, 1), " " if "`" in text or not text else ""
    return f"{ticks}{space}{printable(text)}{space}{ticks}"


def backticks(text: str, at_least: int) -> str:
    """Return more backticks than `text` has in a row, so that it cannot close them."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def format_bytes(count: float) -> str:
    """Return a size in GiB, or in MiB below that."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
