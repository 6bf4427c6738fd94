from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ding_rlhf.data.messages import Messages
from ding_rlhf.errors import InputError

# The last three end an episode of several turns that its env has not ended.
FinishReason = Literal["stop", "stop_string", "length", "max_turns", "context", "timeout"]


@dataclass(slots=True, repr=False, eq=False)
class EpisodeBatch:
    """One iteration's answers: what `ctx.train_data` holds.

    Tensors are on the CPU. Those per token are [answers, tokens], hold the answer alone, and are 0 past its end.
    Column `t` belongs to the answer's token `t`: the log-prob of choosing it, the value of the state before it, the
    reward for it. A field is None until some middleware sets it.
    """

    # Per answer, from the collector. The answers to one prompt are neighbours.
    prompts: list[str | Messages]  # the row's own value
    prompt_ids: list[list[int]]  # what the model saw
    responses: list[str]
    rows: list[dict[str, Any]]  # the source row, with all its columns
    origins: list[str]  # its file and row number
    finish_reasons: list[FinishReason]
    lengths: Tensor  # int64
    group_ids: Tensor  # int64; equal for answers to the same draw of a prompt
    policy_versions: Tensor  # int64; optimizer steps made before the answer was sampled

    # Per token, from the collector.
    response_ids: Tensor  # int64
    mask: Tensor  # bool; the model's own tokens, which are the ones trained
    log_probs: Tensor  # the sampler's, of the whole softmax
    temperature: float = 1.0  # of every log-prob in the batch

    # Per answer, from the reward.
    scores: Tensor | None = None
    score_parts: dict[str, Tensor] = field(default_factory=dict)  # unweighted; NaN where a part does not apply

    # Per token, from later steps.
    rewards: Tensor | None = None  # the score on the last token, less the KL penalty on each
    ref_log_probs: Tensor | None = None  # of the whole softmax
    old_log_probs: Tensor | None = None  # what PPO's ratio divides by; under the sampling masks, if any
    values: Tensor | None = None
    advantages: Tensor | None = None  # not whitened: the trainer does that
    returns: Tensor | None = None  # the critic's targets; without them it is not trained

    # From an env of several turns. There an answer is all that follows the prompt, and `mask` is False on the env's
    # replies, while `responses` hold the model's own turns alone, with a line break between them.
    turns: list[Messages] | None = None  # per answer: the model's turns and the env's replies
    step_rewards: Tensor | None = None  # per token: each step's reward, on the last token of its turn
    env_scores: Tensor | None = None  # per answer: their sum, or NaN if the env gave none
    env_counts: dict[str, Tensor] = field(default_factory=dict)  # per answer, such as "turns" and "tool_calls"

    score_notes: list[dict[str, str | float]] | None = None  # per answer: the rewards' text, such as a judge's verdict
    sampled_apart: bool = False  # by a server or by older weights, so `log_probs` are not the learner's

    # Where top_p, top_k, min_new_tokens or a repetition penalty shaped the distribution that drew the tokens.
    sampling_masks: list[list[bytes]] | None = None  # per answer and token: what could have been drawn there
    masked_log_probs: Tensor | None = None  # per token: the sampler's, of that distribution
    repetition_penalty: float = 1.0

    # The settings by which `rewards` differ from `scores`, and whether any step has read `rewards` since the last.
    shaped_by: tuple[str, ...] = ()
    rewards_were_read: bool = False
    given_scores: Tensor | None = None  # `scores` as they were when `rewards` were made from them

    if not TYPE_CHECKING:  # mypy would take it to mean that any attribute exists

        def __getattribute__(self, name: str) -> Any:
            """Note a read of `rewards`: advantages that are made without one have lost every penalty."""
            if name == "rewards":
                self.rewards_were_read = True
            return object.__getattribute__(self, name)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A checkpoint may hold a batch from before a field existed."""
        self.__init__(**state[1])  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.responses)

    def __repr__(self) -> str:
        return f"EpisodeBatch({len(self)} answers, {int(self.lengths.sum())} tokens)"

    def note_shaping(self, setting: str) -> None:
        """Say that `setting` has just changed `rewards`, so that a list which then ignores them can be refused."""
        self.shaped_by, self.rewards_were_read = (*self.shaped_by, setting), False

    def behavior_log_probs(self) -> Tensor:
        """[answers, tokens]: the sampler's log-probs under the distribution that it drew each token from."""
        return self.log_probs if self.masked_log_probs is None else self.masked_log_probs

    def column(self, name: str) -> list[Any]:
        """Each answer's value in a column of the data."""
        for row, origin in zip(self.rows, self.origins, strict=True):
            if name not in row:
                raise InputError(f"{origin}: there is no '{name}' column, only: {', '.join(row)}.")
        return [row[name] for row in self.rows]

    def check_shapes(self, *needed: str) -> None:
        """Refuse a per-token field that has another shape, or is `needed` and not set. The rest become plain fp32."""
        for name in ("rewards", "ref_log_probs", "old_log_probs", "values", "advantages", "returns"):
            value = getattr(self, name)
            if value is None and name in needed:
                raise InputError(f"No middleware has set ctx.train_data.{name}.")
            if value is not None and not (isinstance(value, Tensor) and value.shape == self.mask.shape):
                found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise InputError(
                    f"ctx.train_data.{name} must be an [answers, tokens] tensor of {list(self.mask.shape)}, "
                    f"but is {found}."
                )
            if value is not None:
                setattr(self, name, value.detach().float().cpu())

    def answer_ids(self) -> list[list[int]]:
        return unpad(self.response_ids, self.lengths)

    def on_last_token(self, per_answer: Tensor) -> Tensor:
        """[answers] to [answers, tokens]: each number on the last of the model's own tokens, and 0 elsewhere."""
        is_last = self.mask & (self.mask.cumsum(1) == self.mask.sum(1, keepdim=True))
        return torch.where(is_last, per_answer[:, None].float(), 0.0)

    def longest_turns(self) -> Tensor:
        """[answers]: the most tokens that the model wrote in a row."""
        written = functional.pad(self.mask, (1, 0)).cumsum(1)
        return (written - written.where(~functional.pad(self.mask, (1, 0)), 0).cummax(1).values).amax(1)

    def select(self, which: Tensor | Sequence[int]) -> EpisodeBatch:
        """A batch of some answers, chosen by index or by a boolean mask."""
        index = torch.arange(len(self))[which if isinstance(which, Tensor) else list(which)]

        def pick(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: pick(part) for name, part in value.items()}
            if isinstance(value, list):
                return [value[i] for i in index.tolist()]
            return value[index] if isinstance(value, Tensor) else value

        were_read = self.rewards_were_read  # copying the rewards must not count as the new batch's use of them
        fields = {f.name: pick(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return EpisodeBatch(**{**fields, "rewards_were_read": were_read})

    @staticmethod
    def concat(batches: Sequence[EpisodeBatch]) -> EpisodeBatch:
        """One after another. A field that any of them lacks is None."""
        width = max(batch.mask.shape[1] for batch in batches)

        def join(values: list[Any]) -> Any:
            if any(value is None for value in values):
                return None
            if isinstance(values[0], dict):
                absent = [torch.full((len(batch),), torch.nan) for batch in batches]
                names = dict.fromkeys(name for value in values for name in value)
                return {name: join([v.get(name, nan) for v, nan in zip(values, absent, strict=True)]) for name in names}
            if isinstance(values[0], Tensor):
                return torch.cat([functional.pad(v, (0, width - v.shape[1])) if v.ndim == 2 else v for v in values])
            return [item for value in values for item in value] if isinstance(values[0], list) else values[0]

        were_read = any(batch.rewards_were_read for batch in batches)
        names = [f.name for f in dataclasses.fields(EpisodeBatch)]
        fields = {name: join([getattr(batch, name) for batch in batches]) for name in names}
        return EpisodeBatch(**{**fields, "rewards_were_read": were_read})


def pad(rows: Sequence[Sequence[float]], dtype: torch.dtype, fill: float = 0) -> Tensor:
    """Ragged rows as [rows, longest], filled on the right."""
    width = max(map(len, rows), default=0)
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=dtype).view(len(rows), width)


def unpad(padded: Tensor, lengths: Tensor) -> list[list[Any]]:
    return [row[:length] for row, length in zip(padded.tolist(), lengths.tolist(), strict=True)]


def length_mask(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]
