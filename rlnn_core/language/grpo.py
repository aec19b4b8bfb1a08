"""Group relative policy optimisation (Shao et al. 2024)."""

import logging
from collections.abc import Sequence

from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.language.data.tables import Source
from rlnn_core.language.graph_learner import GraphLearner
from rlnn_core.language.graphs import grpo_graph
from rlnn_core.language.grpo_recipe import recipe
from rlnn_core.language.grpo_update import GRPOUpdate
from rlnn_core.language.protocols import Sampler, Tokenizer
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss
from rlnn_core.runtime.contract import Module

_log = logging.getLogger("rlnn")


class GRPO(GraphLearner):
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
        self._configure(config)
        recipe(self.config, self.engine, estimator, policy_loss)  # Refuses before any model loads.
        if self.config.num_generations == 1 and estimator is None:
            _log.warning("with num_generations=1 a completion has no others to be compared with")
        super().__init__(
            grpo_graph(self.config, estimator=estimator, policy_loss=policy_loss),
            self.config,
            interfaces={"grpo": GRPOUpdate},
            data=data,
            eval_data=eval_data,
            rewards=rewards,
            model=model,
            tokenizer=tokenizer,
            sampler=sampler,
            device=device,
        )
