"""A stage's settings as the trainer reads them."""

from typing import Protocol

from rlnn_core.config.memory_reward import MemoryRewardConfig
from rlnn_core.memory_rl.freezing import Rates, Schedule


class StageSettings(Rates, Protocol):
    """An `MRLStage` in which every shared value has been filled in."""

    steps: int
    epochs: int
    data: str | None
    strategy: str
    teacher_forcing: bool
    unfreeze_epoch: Schedule
    random_resets: bool
    random_resets_from: int
    random_resets_ratio: float
    stop_reward: float | None
    patience: int | None
    reward: MemoryRewardConfig
    update_epochs: int
    entropy_coef: float
    gradient_writes: int
    weight_decay: float
    critic_weight_decay: float
