"""The settings of the memory reward."""

import math
from dataclasses import dataclass

from rlnn_core.arguments.checks import UNIT
from rlnn_core.config.settings import COUNT, Settings, within
from rlnn_core.errors import ConfigError

_SUM_TOLERANCE = 1e-6
_COPIED = ("neg_bleu_factor", "neg_cos_factor", "neg_cos_ref_factor", "neg_cos_saved_factor")


@dataclass(frozen=True, kw_only=True)
class MemoryRewardConfig(Settings):
    """A `neg_` factor serves the negative mode. If it is None, it copies the one without `neg_`."""

    bleu_factor: float = 0.5
    cos_factor: float = 0.5
    len_factor: float | None = None
    neg_bleu_factor: float | None = None
    neg_cos_factor: float | None = None

    bleu_with_saved_data: bool = False
    smooth_bleu: bool | None = None
    """None smooths only with `bleu_with_saved_data`."""
    bleu_ref_factor: float = 0.5
    bleu_saved_factor: float = 0.5
    neg_bleu_ref_factor: float = 0.5
    neg_bleu_saved_factor: float = 0.5
    bleu_ref_weights: tuple[float, ...] = within((0.5, 0.5), UNIT)
    bleu_saved_weights: tuple[float, ...] = within((0.5, 0.5), UNIT)

    cos_ref_factor: float = 0.5
    cos_saved_factor: float = 0.5
    neg_cos_ref_factor: float | None = None
    neg_cos_saved_factor: float | None = None
    multi_cos_ref_factor: float = 0.3
    multi_cos_saved_factor: float = 0.5
    multi_cos_running_mean_factor: float = 0.2
    use_running_mean: bool = True
    running_mean_decay: float = within(0.2, UNIT)

    reward_len: bool = False
    neg_reward_len: bool = False
    target_len_as_ref: bool = False
    max_rewarded_len: int | None = within(None, COUNT)

    tanh_reward_scale: bool = False
    """Maps R to 2R − 1. Despite its name it is linear."""
    rewards_scale: float = 1.0
    allow_not_summing_factors: bool = False
    debug_mode: int = within(0, COUNT._replace(low=0, high=2, wording="0, 1 or 2"))
    """1 prints each term's mean, and 2 also each row's BLEU and length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("bleu_ref_weights", "bleu_saved_weights"):
            if not getattr(self, name):
                raise ConfigError(f"{name} needs an entry for each order of n-gram, and has none")
        if self.reward_len and self.len_factor is None:
            raise ConfigError("reward_len needs a len_factor")
        if self.reward_len and not self.target_len_as_ref and self.max_rewarded_len is None:
            raise ConfigError("reward_len needs max_rewarded_len, or target_len_as_ref")
        for names in () if self.allow_not_summing_factors else self._mixes():
            if abs((total := math.fsum(map(self._factor, names))) - 1) > _SUM_TOLERANCE:
                raise ConfigError(
                    f"{' + '.join(names)} is {total:g}, and must be 1; mend them, or set "
                    "allow_not_summing_factors"
                )

    def _factor(self, name: str) -> float:
        value = getattr(self, name)
        return float(getattr(self, name[4:]) if value is None and name in _COPIED else value)

    def _mixes(self) -> list[tuple[str, ...]]:
        length = ("len_factor",) if self.reward_len else ()
        pairs = ("bleu", "cos", "neg_bleu", "neg_cos")
        return [
            ("bleu_factor", "cos_factor", *length),
            ("neg_bleu_factor", "neg_cos_factor", *length),
            *((f"{pair}_ref_factor", f"{pair}_saved_factor") for pair in pairs),
            ("multi_cos_ref_factor", "multi_cos_saved_factor", "multi_cos_running_mean_factor"),
        ]
