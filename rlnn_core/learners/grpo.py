"""Group relative policy optimisation (Shao et al. 2024)."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.errors import ModelError
from rlnn_core.learners.grpo_recipe import recipe
from rlnn_core.learners.grpo_update import GRPOUpdate
from rlnn_core.learners.language_learner import LanguageLearner
from rlnn_core.learners.learner import Record
from rlnn_core.lm.loading import load_model
from rlnn_core.lm.packing import Tokens, padded
from rlnn_core.lm.protocols import Completions, Sampler, Sampling, Tokenizer
from rlnn_core.lm.replica import Replica, Sequences
from rlnn_core.lm.rollouts import Rollouts
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss
from rlnn_core.runtime import Module
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import Stateful
from rlnn_core.text.examples import Example, Source
from rlnn_core.text.rewards import RewardFunction

_log = logging.getLogger("rlnn")


class GRPO(LanguageLearner):
    """GRPO on the model, data and rewards that `config` names. Each keyword replaces one part.

    `data` and `eval_data` are files or lists of rows. `model`, `tokenizer` and `sampler` meet the
    protocols `LanguageModel`, `Tokenizer` and `Sampler`. `policy_loss` is taken to be a mean over
    tokens unless it has a `reduce`, and is given `weights=` when there are any.
    """

    algorithm = "grpo"
    _config_type = GRPOConfig
    config: GRPOConfig

    def __init__(
        self,
        config: GRPOConfig | None = None,
        *,
        data: Source | None = None,
        eval_data: Source | None = None,
        rewards: Sequence[RewardFunction | str] | None = None,
        model: Module | None = None,
        tokenizer: Tokenizer | None = None,
        sampler: Sampler | None = None,
        estimator: AdvantageEstimator | None = None,
        policy_loss: PolicyLoss | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(
            config, data, eval_data, rewards, tokenizer, device, own_model=model is not None
        )
        config, runtime = self.config, self.runtime
        parts = recipe(config, self.engine, estimator, policy_loss)
        if model is None:
            model = load_model(runtime, self._folder, config)  # type: ignore[arg-type]
        self._replica = Replica(runtime, model, config)
        self.model = self._replica.model
        self._rollouts = Rollouts(self._replica, sampler, config.quantize_for_rollouts)
        self._reference = None
        if config.kl_coeff:
            self._reference = Replica(runtime, self._rollouts.lighter(runtime.clone(model)), config)
        self._update = GRPOUpdate(self._replica, config, parts)
        if config.use_compile and not runtime.compiles:
            _log.warning("use_compile does not apply on %s, which runs eagerly", self.engine.name)
        if config.num_generations == 1 and estimator is None:
            _log.warning("with num_generations=1 a completion has no others to be compared with")

    def weights(self) -> dict[str, HostArray]:
        """A copy of the weights that train, under the same names on every backend."""
        return self._update.trainer.weights()

    def load(self, path: Location, *, replay: bool = True) -> dict[str, Any]:
        notes = super().load(path, replay=replay)
        self._rollouts.forget()
        return notes

    def _round(self, examples: Sequence[Example], uniform: HostArray, rate: float) -> Record:
        config = self.config
        group_ids = np.repeat(np.arange(len(examples)), config.num_generations)
        asked = [examples[group] for group in group_ids.tolist()]
        prompts = [self._tokens[example.key] for example in asked]
        drawn = self._rollouts(prompts, self._sampling, uniform, self.batch_steps)
        scored = self._task.rewards(self._samples(asked, drawn.token_ids), self._trainer_state())
        limit = config.max_completion_length
        sequences, tables = Sequences(prompts, [ids[:limit] for ids in drawn.token_ids]), {}
        if drawn.log_probs is not None:
            rows, shape = [row[:limit] for row in drawn.log_probs], (len(asked), sequences.width)
            tables["sampler_log_probs"] = padded(rows, shape, np.float32)
        if self._reference is not None:
            (tables["ref_log_probs"],) = self._reference.score(sequences)
        metrics = self._update(sequences, scored.totals, group_ids, tables, rate)
        length = float(np.mean(list(map(len, drawn.token_ids))))
        return {**metrics, **scored.metrics(), "completion_length": length}

    def _generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        return self._replica.generate(prompts, sampling, uniform)

    def _export_model(self, folder: Path) -> None:
        if not hasattr(self.model, "export"):
            raise ModelError("your own model has no export(folder); save it with its framework")
        self.model.export(folder)

    def _parts(self) -> dict[str, Stateful]:
        return {**super()._parts(), "policy": self._update.trainer}
