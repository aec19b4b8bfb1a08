"""What flows through a language model's graph, one for each sequence."""

import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.config.model_training import SamplingConfig
from rlnn_core.errors import ShapeError
from rlnn_core.language.data.examples import Example

FinishReason: TypeAlias = Literal["stop", "length", "turns"]
"""It ended by itself, or at the limit of tokens, or at the limit of turns."""


@dataclass(frozen=True)
class TokenizedPrompt:
    token_ids: tuple[int, ...]
    example: Example
    group: int
    """The same for the copies of one prompt."""
    uniform: HostArray
    """Its sampling noise, drawn beforehand so that no way of batching changes a completion."""

    def __len__(self) -> int:
        return len(self.token_ids)


def copies_of(
    examples: Sequence[Example],
    tokens: Mapping[str, tuple[int, ...]],
    uniform: HostArray,
    first_group: int = 0,
) -> list[TokenizedPrompt]:
    """A group for each example, with a prompt for each row of `uniform`."""
    groups = np.repeat(range(len(examples)), len(uniform) // len(examples)).tolist()
    return [
        TokenizedPrompt(tokens[examples[group].key], examples[group], first_group + group, noise)
        for group, noise in zip(groups, uniform, strict=True)
    ]


def sampling_noise(config: SamplingConfig, prompts: int, *draw: int) -> HostArray:
    """For every row and position, so that no way of batching them changes the result."""
    shape = prompts * config.num_generations, config.max_new_tokens
    return np.random.default_rng([config.seed, 3, *draw]).random(shape, np.float32)


class Local(NamedTuple):
    """An environment, which goes to another process only if it can be pickled."""

    value: Any

    def __reduce__(self) -> tuple[type, tuple[object]]:
        try:
            pickle.dumps(self.value)
        except Exception:
            return Local, (_LeftBehind(),)
        return Local, (self.value,)


class _LeftBehind:
    def __getattr__(self, name: str) -> object:
        raise AttributeError(
            f"the environment cannot be pickled, so its {name} stayed in the process that played "
            "the episode; give the environment a get_reward method"
        )


class Outcome(NamedTuple):
    """Of an episode with tools or an environment."""

    last_text: str
    """The model's last turn."""
    reward: float | None
    """The environment's own."""
    environment: Local
    turns: int
    tool_calls: int
    tool_errors: int
    first_exception: str | None = None
    """Of a tool or a step, which may be the user's fault and not the model's."""


@dataclass(frozen=True)
class Episode:
    """A prompt, and all the tokens that followed it."""

    prompt: TokenizedPrompt
    token_ids: list[int]
    _: KW_ONLY
    loss_mask: Sequence[bool] | None = None
    """For each token, whether the policy chose it, or None if it chose all. The others are read,
    but not trained on."""
    sampler_log_probs: Sequence[float] | None = None
    """Of each token, if the sampler may differ from the model. GRPO then corrects for that."""
    policy_version: int = 0
    """How many updates the sampler's weights had had."""
    finish_reason: FinishReason = "stop"
    messages: Sequence[Mapping[str, object]] = ()
    """The turns that the tokens spell, if they are more than one completion."""
    outcome: Outcome | None = None
    mean_log_prob: float = math.nan
    """Of the chosen tokens under the sampler. Its negative estimates the policy's entropy."""

    def __post_init__(self) -> None:
        if self.loss_mask is not None and len(self.loss_mask) != len(self.token_ids):
            raise ShapeError(
                f"loss_mask has {len(self.loss_mask)} flags for {len(self.token_ids)} token_ids"
            )

    @property
    def group(self) -> int:
        return self.prompt.group

    def with_turns(self, messages: Sequence[Mapping[str, object]], outcome: Outcome) -> "Episode":
        return replace(self, messages=messages, outcome=outcome)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.token_ids)
