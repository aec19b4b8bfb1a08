"""How the model of each role is made, in this process or in a worker that is sent this."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.config.language import LanguageConfig
from rlnn_core.engine.registry import load_backend
from rlnn_core.errors import ModelError
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.model.folder import frozen_padding_id
from rlnn_core.language.model.forward import Output, Replica
from rlnn_core.language.model.loading import load_model
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.protocols import FreezesPadding, Sampler, Sampling, Tokenizer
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
    origin: Origin | None
    tokenizer: Tokenizer
    model: Module | None
    """The user's own, or the one that was loaded here first. Others are cloned from it."""
    rewards: Rewards | None = None
    sampler: Sampler | None = None
    agent: Agent | None = None
    longest_row: float = math.inf
    freezes_padding: bool = False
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
        return self._role(self._copy(), gives="values")

    def giving(self, gives: Output) -> LanguageRole[LanguageConfig]:
        """The actor, with another output."""
        return self._role(self._start(), gives=gives)

    def scorer(self) -> RewardScorer:
        if self.rewards is None:
            raise ModelError("this learner has no rewards")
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
            if self.origin is None:
                raise ModelError("there is no model to load")
            self.model = load_model(self.runtime(), self.origin, self.config)
            pad = frozen_padding_id(self.origin.config) if self.freezes_padding else None
            if pad is not None and isinstance(self.model, FreezesPadding):
                self.model.freeze_padding(pad)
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
        gives: Output = "log_probs",
    ) -> LanguageRole[LanguageConfig]:
        config, stop_ids = self.config, tuple(self.tokenizer.stop_ids)
        sampling = Sampling(
            config.max_new_tokens, stop_ids, config.temperature, config.top_k or None, config.top_p
        )
        replica = Replica(self.runtime(), model, config, gives=gives, longest_row=self.longest_row)
        source = source_for(replica, sampler, quantize, self.agent)
        return LanguageRole(replica, config, sampling, source, self.agent)
