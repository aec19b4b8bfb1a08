"""How the model of each role is made, in this process or in a worker that is sent this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.config.language import LanguageConfig
from rlnn_core.engine.registry import load_backend
from rlnn_core.errors import ModelError
from rlnn_core.language.model.forward import Replica
from rlnn_core.language.model.loading import load_model
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.protocols import Sampler, Sampling, Tokenizer
from rlnn_core.language.rewards.scorer import RewardScorer
from rlnn_core.language.rewards.weighted import Rewards
from rlnn_core.language.sampling.sources import source_for
from rlnn_core.runtime.contract import Module, Runtime
from rlnn_core.runtime.default import start_runtime


@dataclass
class ModelMakers:
    backend: str
    device: str | None
    config: LanguageConfig
    folder: Path | None
    tokenizer: Tokenizer
    rewards: Rewards
    sampler: Sampler | None
    model: Module | None
    """The user's own, or the one that was loaded here first. Others are cloned from it."""
    _runtime: Runtime | None = field(default=None, init=False)

    def makers(self) -> dict[str, Callable[[], object]]:
        return {
            "actor": self.actor,
            "ref": self.reference,
            "critic": self.critic,
            "rew": self.scorer,
        }

    def actor(self) -> LanguageRole[LanguageConfig]:
        return self._role(self._start(), self.sampler, self._quantize)

    def reference(self) -> LanguageRole[LanguageConfig]:
        """Never quantised, or the KL would measure the rounding and pull the policy towards it."""
        return self._role(self._copy())

    def critic(self) -> LanguageRole[LanguageConfig]:
        return self._role(self._copy(), critic=True)

    def scorer(self) -> RewardScorer:
        return RewardScorer(self.runtime(), self.config, self.rewards, self.tokenizer)

    def runtime(self) -> Runtime:
        if self._runtime is None:
            engine, parallel = load_backend(self.backend), self.config.data_parallel
            self._runtime = start_runtime(engine, self.device, data_parallel=parallel)
        return self._runtime

    @property
    def _quantize(self) -> bool:
        return isinstance(self.config, GRPOConfig) and self.config.quantize_for_rollouts

    def _start(self) -> Module:
        if self.model is None:
            if self.folder is None:
                raise ModelError("there is no model to load")
            self.model = load_model(self.runtime(), self.folder, self.config)
        return self.model

    def _copy(self) -> Module:
        """A worker's only model needs no copy."""
        alone = self.config.executor == "ray"
        return self._start() if alone else self.runtime().clone(self._start(), trains=True)

    def _role(
        self,
        model: Module,
        sampler: Sampler | None = None,
        quantize: bool = False,
        *,
        critic: bool = False,
    ) -> LanguageRole[LanguageConfig]:
        config, stop_ids = self.config, tuple(self.tokenizer.stop_ids)
        sampling = Sampling(
            config.max_new_tokens, stop_ids, config.temperature, config.top_k or None, config.top_p
        )
        replica = Replica(self.runtime(), model, config, critic=critic)
        return LanguageRole(replica, config, sampling, source_for(replica, sampler, quantize))
