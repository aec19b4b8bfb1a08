"""What flows through a language model's graph, one for each sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ShapeError
from rlnn_core.language.data.examples import Example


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
    finish_reason: Literal["stop", "length"] = "stop"
    messages: Sequence[Mapping[str, object]] = ()
    """The turns that the tokens spell, if they are more than one completion."""

    def __post_init__(self) -> None:
        if self.loss_mask is not None and len(self.loss_mask) != len(self.token_ids):
            raise ShapeError(
                f"loss_mask has {len(self.loss_mask)} flags for {len(self.token_ids)} token_ids"
            )

    @property
    def group(self) -> int:
        return self.prompt.group

    def __len__(self) -> int:
        return len(self.prompt) + len(self.token_ids)
