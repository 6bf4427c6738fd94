from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.data.layouts.prompts import PromptRow
from ding_rlhf.data.messages import Messages, WithTools, as_messages
from ding_rlhf.data.tool_turns import HOW_TO_CALL, PROBE_NAME
from ding_rlhf.envs.episodes import Episode, ToolEpisode
from ding_rlhf.envs.multi_turn import EpisodeEnv
from ding_rlhf.errors import InputError
from ding_rlhf.tools import Toolbox, ToolCall, ToolResult
from ding_rlhf.tools.parsers import PARSERS, Parser, resolve_parser


class ToolEnv(EpisodeEnv):
    """The model may call `tools`, a `Toolbox` or a list of typed functions, until it writes a turn without a call.

    `parser` is "hermes", "llama3", a function, or "auto" for the form that the chat template writes. Results are turns
    of the tool's; or, given `inline_results` such as "<result>{result}</result>", text inside the model's own turn.
    `call_reward` gives a reward for each call, on the turn that made it.
    """

    def __init__(
        self,
        data: Any,
        tools: Toolbox | Sequence[Callable[..., Any] | str],
        *,
        parser: Parser | str = "auto",
        describe_tools: bool = True,
        inline_results: str | None = None,
        call_reward: Callable[[ToolCall, ToolResult], float] | None = None,
        **options: Any,
    ) -> None:
        if inline_results is not None and "{result}" not in inline_results:
            raise InputError("inline_results must have {result} in it, where the tool's answer goes.")
        super().__init__(data, **options)
        self.toolbox = tools if isinstance(tools, Toolbox) else Toolbox(tools)
        self._parser, self._describe, self._call_reward = resolve_parser(parser), describe_tools, call_reward
        self.gives_rewards = call_reward is not None
        self._is_inline, self._inline_form = inline_results is not None, inline_results or "{result}"

    def open(self) -> None:
        self.toolbox.open()

    def close(self) -> None:
        self.toolbox.close()

    def check_room(self, chat: ChatFormat, context: int, max_new_tokens: int) -> None:
        """It also refuses a template whose calls no parser reads."""
        self._parser_for(chat)
        super().check_room(chat, context, max_new_tokens)

    def _parser_for(self, chat: ChatFormat) -> Parser:
        if self._parser is not None:
            return self._parser
        example = chat.example_call()
        if example is None:
            return PARSERS["hermes"]
        for parser in PARSERS.values():
            if parser(example)[:1] == [ToolCall(PROBE_NAME, {"x": "y"})]:
                return parser
        raise InputError(
            f"The chat template writes a tool call as {example!r:.200}, which no built-in parser reads. Set env.parser "
            "to a function of your own."
        )

    def _prompt(self, given: str | Messages, chat: ChatFormat) -> str | Messages:
        prompt, parser = super()._prompt(given, chat), self._parser_for(chat)
        if isinstance(prompt, str) or not self._describe:
            return prompt
        how_to_call = next((HOW_TO_CALL[name] for name, known in PARSERS.items() if known is parser), "")
        tools = (
            prompt.tools if isinstance(prompt, WithTools) else self.toolbox.schemas
        )  # a row may offer its own choice
        return chat.add_tools(list(as_messages(chat.add_system_prompt(prompt))), tools, how_to_call)

    def _episode(self, row: PromptRow, chat: ChatFormat) -> Episode:
        return ToolEpisode(self.toolbox, self._parser_for(chat), self._is_inline, self._call_reward)
