"""What flows through a language model's graph, one for each sequence."""

from dataclasses import dataclass

from rlnn_core.arrays import HostArray
from rlnn_core.language.data.examples import Example


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    example: Example
    group: int
    """The same for the copies of one prompt."""
    uniform: HostArray
    """Its sampling noise, drawn beforehand so that no way of batching changes a completion."""

    def __len__(self) -> int:
        return len(self.token_ids)


@dataclass(frozen=True)
class Reply:
    prompt: Prompt
    token_ids: list[int]

    @property
    def group(self) -> int:
        return self.prompt.group

    def __len__(self) -> int:
        return len(self.prompt) + len(self.token_ids)
