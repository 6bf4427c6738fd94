"""Environments pose prompts, and turn a sampler's answers into episodes."""

from typing import TYPE_CHECKING

from ding_rlhf.envs.protocol import Env, Step
from ding_rlhf.lazy import lazy_exports

if TYPE_CHECKING:
    from ding_rlhf.envs.chat import ChatEnv
    from ding_rlhf.envs.multi_turn import MultiTurnEnv
    from ding_rlhf.envs.tool import ToolEnv

__all__ = ["ChatEnv", "Env", "MultiTurnEnv", "Step", "ToolEnv"]
__getattr__ = lazy_exports(__name__, ChatEnv="chat", MultiTurnEnv="multi_turn", ToolEnv="tool")
