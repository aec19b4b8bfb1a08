"""How the model of each role is made, in this process or in a worker that is sent this."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.config.language import LanguageConfig
from rlnn_core.engine.registry import load_backend
from rlnn_core.errors import ConfigError, ModelError
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.model.folder import frozen_padding_id
from rlnn_core.language.model.forward import Output, Replica
from rlnn_core.language.model.loading import load_model
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.protocols import (
    CheckpointsActivations,
    FreezesPadding,
    Narrows,
    Sampler,
    Sampling,
    Tokenizer,
)
from rlnn_core.language.rewards.scorer import RewardScorer
from rlnn_core.language.rewards.weighted import Rewards
from rlnn_core.language.sampling.sources import source_for
from rlnn_core.runtime.contract import Module, Runtime
from rlnn_core.runtime.default import start_runtime
from rlnn_core.runtime.large import Sharded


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
    reference_changes: bool = False
    _is_prepared: bool = field(default=False, init=False)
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
        return self._role(self._copy(frozen=not self.reference_changes))

    def critic(self) -> LanguageRole[LanguageConfig]:
        return self._role(self._copy(), gives="values")

    def giving(self, gives: Output) -> LanguageRole[LanguageConfig]:
        """The actor, with another output."""
        return self._role(self._start(), gives=gives)

    def scorer(self) -> RewardScorer:
        if self.rewards is None:
            raise ModelError("this learner has no rewards")
        runtime = self.runtime()
        if isinstance(runtime, Sharded):  # Each rank scores its own rows, at its own pace.
            runtime = start_runtime(runtime.engine, runtime.device)
        return RewardScorer(runtime, self.config, self.rewards, self.tokenizer)

    def finish(self) -> None:
        """Once every role is made, since a sharded model cannot be copied."""
        if self.model is not None and self._is_prepared:
            self.spread(self.model)

    def spread(self, model: Module) -> Module:
        if isinstance(runtime := self.runtime(), Sharded):
            runtime.shard(model)
        return model

    def runtime(self) -> Runtime:
        if self._runtime is None:
            engine, config = load_backend(self.backend), self.config
            self._runtime = start_runtime(
                engine, self.device, data_parallel=config.data_parallel, shard=config.shard
            )
        return self._runtime

    @property
    def _quantize(self) -> bool:
        config = self.config
        return (
            isinstance(config, GRPOConfig)
            and config.quantize_for_rollouts
            and not config.sampler_url
        )

    def _start(self) -> Module:
        if self.model is None:
            if self.origin is None:
                raise ModelError("there is no model to load")
            self.model = load_model(self.runtime(), self.origin, self.config)
            pad = frozen_padding_id(self.origin.config) if self.freezes_padding else None
            if pad is not None and isinstance(self.model, FreezesPadding):
                self.model.freeze_padding(pad)
        if self.config.activation_checkpointing and not self._is_prepared:
            if not isinstance(self.model, CheckpointsActivations):
                raise ConfigError(
                    "activation_checkpointing needs your own model to have checkpoint_activations()"
                )
            self.model.checkpoint_activations()
        self._is_prepared = True
        return self.model

    def _copy(self, *, frozen: bool = False) -> Module:
        """A worker's only model needs no copy."""
        alone = self.config.executor == "ray"
        model = self._start() if alone else self.runtime().clone(self._start(), trains=True)
        if frozen and isinstance(model, Narrows):
            model.narrow()
        return self.spread(model)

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
