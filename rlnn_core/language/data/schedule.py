"""Which examples each update takes, and at what rate. Both follow from its number alone."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rlnn_core.config.model_training import ModelTrainingConfig
from rlnn_core.maths.schedules import remaining_share


@dataclass(frozen=True)
class Plan:
    ORDER: ClassVar = ("seed", "batch_size", "gradient_accumulation_steps", "max_train_samples")
    """The settings that fix which examples an update takes."""
    config: ModelTrainingConfig
    examples: int

    @property
    def total(self) -> int:
        """The number of updates."""
        config = self.config
        whole = config.num_epochs * self._updates_per_epoch
        return config.steps or min(whole, config.max_updates or whole)

    def indices(self, update: int) -> list[int]:
        """The last update of a pass takes what is left."""
        epoch, turn = divmod(update, self._updates_per_epoch)
        order = np.random.default_rng([self.config.seed, 1, epoch]).permutation(self.examples)
        start = turn * self._per_update
        return list(order[: self._per_epoch][start : start + self._per_update].tolist())

    def learning_rate(self, update: int, total: int) -> float:
        config, schedule = self.config, self.config.lr_scheduler_type
        warm = min(1.0, update / max(1, math.floor(total * config.warmup_ratio)))
        # MLX-GRPO's cosine gives update 0 no rate even without a warm-up, and is kept as it is.
        if config.warmup_ratio == 0 and schedule != "cosine":
            warm = 1.0
        return config.learning_rate * warm * remaining_share(schedule, min(1.0, update / total))

    @property
    def _per_update(self) -> int:
        return self.config.batch_size * self.config.gradient_accumulation_steps

    @property
    def _per_epoch(self) -> int:
        return min(self.examples, self.config.max_train_samples or self.examples)

    @property
    def _updates_per_epoch(self) -> int:
        return math.ceil(self._per_epoch / self._per_update)
