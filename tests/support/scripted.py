"""A sampler that says what a test tells it to, since a tiny random model writes no tool calls."""

import contextlib
import json

import tiny
from ding_rlhf.data import ChatFormat
from ding_rlhf.generation import SamplingParams
from ding_rlhf.generation.local.multi_turn import PlainDialogues
from ding_rlhf.generation.sequence import StopConditions


class Scripted:
    """`say` is the turns of every episode, or a function from all that the model has seen to its next turn."""

    def __init__(self, say, template="qwen", context=4096):
        self.chat = ChatFormat(tiny.byte_tokenizer(tiny.CHAT_TEMPLATES.get(template, template)))
        self._say, self.context, self.seen = say, context, []

    @contextlib.contextmanager
    def multi_turn(self, params):
        turns = {}

        def finish(groups):
            for draft in (draft for group in groups for draft in group):
                assert len(draft.prompt) + params.max_new_tokens <= self.context
                self.seen.append(self.chat.decode(draft.prompt, specials=True))
                turn = turns[draft.key] = turns.get(draft.key, -1) + 1
                text = self._say(self.seen[-1]) if callable(self._say) else self._say[turn]
                for token in [*self.chat.encode_answer(text), 0]:
                    draft.add(token, -1.0)

        yield PlainDialogues(finish, StopConditions(params.max_new_tokens, [0], params.stop_strings, self.chat))


def play(env, sampler, n=1, **sampling):
    params = SamplingParams(**{"max_new_tokens": 400, **sampling})
    return env.play(sampler, env.sample(None, sampler, params)[0], n, params, "train")


def hermes(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
