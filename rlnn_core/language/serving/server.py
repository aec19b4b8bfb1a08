"""What rlnn asks of a sampling server."""

from pathlib import Path
from typing import NamedTuple, Protocol

from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.protocols import Sampling


class Snapshot(NamedTuple):
    """One version of the weights. No two have folders of the same name."""

    folder: Path
    is_adapter: bool


class Server(Protocol):
    takes_adapters: bool

    def load(self, snapshot: Snapshot) -> None:
        """Serve it from now on. It may be asked again, after a restart."""

    def complete(
        self, prompt: Tokens, sampling: Sampling, seed: int
    ) -> tuple[list[int], list[float]]:
        """The tokens, with any stop token, and their log-probs under `sampling`."""

    def likeliest(self, prompt: Tokens, temperature: float, count: int) -> dict[int, float]:
        """The log-probs of so many next tokens."""

    def release(self) -> None:
        """Free whatever only this run would use."""
