"""The date and time that chat templates see.

Some templates, such as Llama 3.2's, write today's date into every prompt. A run freezes the clock at its start, so that
its prompts are the same on every rank, after midnight, and after a resume.
"""

import contextlib
import datetime
import functools
import json
import string
from collections.abc import Iterator

# A global and not a context variable: prompts are also rendered on the sampler's and the rewards' threads.
_frozen_at: datetime.datetime | None = None

# transformers gives templates its own strftime_now, and lets no function through the keyword arguments. So a macro of
# that name goes in front of the template, and looks each directive up in a table.
_MACRO = (
    "{% macro strftime_now(pattern) %}{% set table = TABLE %}"
    "{% for piece in pattern.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% for part in piece.split('%') %}{% set size = 2 if part[:2] in table else 1 %}"
    "{{ part if loop.first else table.get(part[:size], '%' + part[:size]) + part[size:] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)
_FLAGS = ("", "-", "_", "0", "^", "#")


def now() -> datetime.datetime:
    """Return the date and time that templates see."""
    return _frozen_at or datetime.datetime.now()


@contextlib.contextmanager
def frozen_at(time: datetime.datetime) -> Iterator[None]:
    """Make every template see `time` inside this block: the actor's, a reward model's and a local judge's."""
    global _frozen_at
    before, _frozen_at = _frozen_at, time
    try:
        yield
    finally:
        _frozen_at = before


def with_frozen_clock(template: str) -> str:
    """Return the template, made to see the frozen clock if it reads the date and the clock is frozen."""
    return _macro(_frozen_at) + template if _frozen_at and "strftime_now" in template else template


@functools.lru_cache(maxsize=1)
def _macro(time: datetime.datetime) -> str:
    table = {}
    for directive in (flag + letter for flag in _FLAGS for letter in string.ascii_letters):
        with contextlib.suppress(ValueError):  # each system has directives of its own
            table[directive] = time.strftime(f"%{directive}")
    return _MACRO.replace("TABLE", json.dumps(table))
