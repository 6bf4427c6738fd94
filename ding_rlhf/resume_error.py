from __future__ import annotations

from ding_rlhf.errors import InputError


class ResumeError(InputError):
    """A refusal whose message advises Python's `resume=True` or `allow_changes=True`."""

    def for_command_line(self) -> InputError:
        """The same refusal, advising the options of those names."""
        return InputError(str(self).replace("allow_changes=True", "--allow-changes").replace("resume=True", "--resume"))
