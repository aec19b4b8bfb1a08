"""The settings of the memory reward."""

import math
from dataclasses import dataclass

from rlnn_core.arguments.checks import UNIT
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.settings import COUNT, Settings, within
from rlnn_core.errors import ConfigError

_SUM_TOLERANCE = 1e-6
_COPIED = ("neg_bleu_factor", "neg_cos_factor", "neg_cos_ref_factor", "neg_cos_saved_factor")


@lists_settings
@dataclass(frozen=True, kw_only=True)
class MemoryRewardConfig(Settings):
    """The settings of `MemoryReward`, which mixes BLEU, cosines of embeddings, and length.

    The factors of each mix must sum to 1. The negative mode uses the `neg_` factors.
    """

    bleu_factor: float = 0.5
    """The weight of the BLEU term."""
    cos_factor: float = 0.5
    """The weight of the cosine term."""
    len_factor: float | None = None
    """The weight of the length term, which `reward_len` needs."""
    neg_bleu_factor: float | None = None
    """Replaces `bleu_factor` in the negative mode, unless it is None."""
    neg_cos_factor: float | None = None
    """Replaces `cos_factor` in the negative mode, unless it is None."""

    bleu_with_saved_data: bool = False
    """Whether the BLEU term also compares the answer with the saved turn."""
    smooth_bleu: bool | None = None
    """Whether BLEU is smoothed. None smooths only with `bleu_with_saved_data`."""
    bleu_ref_factor: float = 0.5
    """The reference's share of the BLEU term, with `bleu_with_saved_data`."""
    bleu_saved_factor: float = 0.5
    """The saved turn's share of the BLEU term, with `bleu_with_saved_data`."""
    neg_bleu_ref_factor: float = 0.5
    """Replaces `bleu_ref_factor` in the negative mode."""
    neg_bleu_saved_factor: float = 0.5
    """Replaces `bleu_saved_factor` in the negative mode."""
    bleu_ref_weights: tuple[float, ...] = within((0.5, 0.5), UNIT)
    """The weight of each order of n-gram, against the reference."""
    bleu_saved_weights: tuple[float, ...] = within((0.5, 0.5), UNIT)
    """The weight of each order of n-gram, against the saved turn."""

    cos_ref_factor: float = 0.5
    """The reference's share of the cosine term."""
    cos_saved_factor: float = 0.5
    """The saved turn's share of the cosine term."""
    neg_cos_ref_factor: float | None = None
    """Replaces `cos_ref_factor` in the negative mode, unless it is None."""
    neg_cos_saved_factor: float | None = None
    """Replaces `cos_saved_factor` in the negative mode, unless it is None."""
    multi_cos_ref_factor: float = 0.3
    """The reference's share of the cosine term, when the running mean is in use."""
    multi_cos_saved_factor: float = 0.5
    """The saved turn's share of the cosine term, when the running mean is in use."""
    multi_cos_running_mean_factor: float = 0.2
    """The running mean's share of the cosine term."""
    use_running_mean: bool = True
    """Whether the cosine term also compares with a running mean of the earlier turns."""
    running_mean_decay: float = within(0.2, UNIT)
    """The share of the running mean that stays when a turn is added."""

    reward_len: bool = False
    """Whether to add the length term: the answer's length over its target, up to 1."""
    neg_reward_len: bool = False
    """Whether the length term falls again beyond the target."""
    target_len_as_ref: bool = False
    """Whether the target length is the reference's, and not `max_rewarded_len`."""
    max_rewarded_len: int | None = within(None, COUNT)
    """The target length, in tokens."""

    tanh_reward_scale: bool = False
    """Whether to map the reward R to 2R − 1. Despite its name, that is linear."""
    rewards_scale: float = 1.0
    """Multiplies the final reward."""
    allow_not_summing_factors: bool = False
    """Whether to accept a mix whose factors do not sum to 1."""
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
