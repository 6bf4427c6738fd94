"""Readers and record types. The readers import no torch, so that a broken file is reported at once."""

from typing import TYPE_CHECKING

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.chat.training_ids import encode_demonstration, encode_preference, end_of_turn_ids
from ding_rlhf.data.layouts.demonstrations import Demonstration, DemonstrationSet
from ding_rlhf.data.layouts.preferences import Preference, PreferenceSet
from ding_rlhf.data.layouts.prompts import PromptSet
from ding_rlhf.data.splits import hold_out, split_by_prompt
from ding_rlhf.lazy import lazy_exports

if TYPE_CHECKING:
    from ding_rlhf.data.batch import EpisodeBatch

__all__ = [
    "ChatFormat",
    "Demonstration",
    "DemonstrationSet",
    "EpisodeBatch",
    "Preference",
    "PreferenceSet",
    "PromptSet",
    "encode_demonstration",
    "encode_preference",
    "end_of_turn_ids",
    "hold_out",
    "split_by_prompt",
]
__getattr__ = lazy_exports(__name__, EpisodeBatch="batch")
