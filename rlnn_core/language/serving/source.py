"""A rollout source that samples from a server. Only rank 0 talks to it."""

import secrets
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.episodes import Episode, TokenizedPrompt
from rlnn_core.language.model.loading import is_narrow
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.model.start import Start
from rlnn_core.language.model.weight_files import writing_weights
from rlnn_core.language.protocols import Completions, Sampling
from rlnn_core.language.sampling.sources import SamplerSource
from rlnn_core.language.serving.client import Client
from rlnn_core.language.serving.server import Server, Snapshot
from rlnn_core.language.serving.verification import Verifier
from rlnn_core.runtime.contract import Module
from rlnn_core.storage.files import writing

_PROBES = 4


class ServerSource(SamplerSource):
    def __init__(
        self,
        server: Server,
        start: Start,
        prompts: Sequence[Tokens],
        role: LanguageRole[LanguageConfig],
        agent: Agent | None,
    ) -> None:
        super().__init__(role.replica, agent, self._from_server)
        self._role, self._start, config = role, start, role.config
        self._ranks = role.replica.runtime.ranks
        self._sends_adapters = start.has_adapters and server.takes_adapters
        self._probes = sorted(set(prompts), key=lambda x: (len(x), x))[:_PROBES]
        verifier = Verifier(role.replica.next_logits(self._probes), four_bit=config.load_in_4bit)
        self._client = Client(server, config, self._probes, verifier)
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._folder = self._ranks.first(self._new_folder)
        self._latest: tuple[Snapshot, HostArray]

    def load_weights(self, model: Module, version: int) -> None:
        """Writes them. The server is told only when it comes to the prompts that they are for."""
        name = self._ranks.first(lambda: f"rlnn-{version}-{secrets.token_hex(4)}")
        folder, role, is_first = self._folder / name, self._role, self._ranks.rank == 0

        def write() -> None:
            if not self._sends_adapters:
                # Rounding would erase much of what merged adapters add.
                narrow = (
                    is_narrow(role.replica.runtime, role.config) and not self._start.has_adapters
                )
                role.export(folder, "bfloat16" if narrow else "float32")
            elif (weights := role.weights()) and is_first:
                self._start.write_adapter(weights, folder, "peft")

        self._ranks.first(writing(folder)(folder.mkdir))
        self._ranks.each(writing_weights(folder)(write))
        logits = role.replica.next_logits(self._probes)
        self._latest, self._newest = (Snapshot(folder, self._sends_adapters), logits), version

    def collect(self) -> list[Episode]:
        work = self.later(*self._submitted.pop(0))
        return self._ranks.each_unless_stopped(lambda: [] if self._ranks.rank else work())[0]

    def later(
        self, prompts: Sequence[TokenizedPrompt], sampling: Sampling
    ) -> Callable[[], list[Episode]]:
        return partial(self._sample, prompts, sampling, self._latest, self._newest)

    def close(self) -> None:
        self._client.close()
        if self._scratch is not None:
            self._scratch.cleanup()

    def _sample(
        self,
        prompts: Sequence[TokenizedPrompt],
        sampling: Sampling,
        weights: tuple[Snapshot, HostArray],
        version: int,
    ) -> list[Episode]:
        self._client.serve(*weights)
        self._version = version
        return self._episodes(prompts, sampling)

    def _from_server(
        self, _: object, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        return self._client.complete(prompts, sampling, uniform)

    def _new_folder(self) -> Path:
        named = self._role.config.sampler_folder
        parent = Path(named or tempfile.gettempdir()).expanduser().absolute()
        with writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            self._scratch = tempfile.TemporaryDirectory(prefix="rlnn-weights-", dir=parent)
            if named:  # The server may be another user's, and the folder says who can read it.
                Path(self._scratch.name).chmod(0o755)
        return Path(self._scratch.name)
