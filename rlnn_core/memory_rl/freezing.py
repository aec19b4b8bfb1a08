"""Which parts of the model train in an epoch, and at what rates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from rlnn_core.arguments import checks
from rlnn_core.config.unfreezing import PHASES
from rlnn_core.errors import ConfigError
from rlnn_core.memory_rl.protocols import ACTOR_PARTS

_FROZEN = {
    "update": ("decoder_cross_attention", "decoder"),
    "fetch": ("encoder", "encoder_cross_attention", "memory_attention"),
    "joint": ("decoder",),
    "all": (),
}
_MEMORY_PARTS = ("encoder_cross_attention", "memory_attention", "decoder_cross_attention")


Schedule: TypeAlias = int | Sequence[int | tuple[int, float]] | Callable[[int], object]


class Rates(Protocol):
    lr: float
    memory_lr: float
    embedding_lr: float
    critic_lr: float
    critic_encoder_lr: float
    freeze_embeddings: bool
    separate_memory_lr: bool


class Phase(NamedTuple):
    name: str = "all"
    frozen_rate: float = 0.0
    """For the parts that the phase would freeze."""


def phase_at(schedule: Schedule, epoch: int, before: Phase) -> Phase:
    """A function is also asked about epoch −1, and may return None to keep the phase."""
    if callable(schedule):
        for asked in (-1, 0) if epoch == 0 else (epoch,):
            before = _returned(schedule(asked), Phase() if asked < 0 else before)
        return before
    if isinstance(schedule, int):
        return Phase("joint" if epoch < schedule else "all")
    phase = Phase("joint")
    for name, switch in zip(PHASES, schedule, strict=True):
        start, rate = switch if isinstance(switch, tuple) else (switch, 0.0)
        phase = Phase(name, rate) if epoch >= start else phase
    return phase


def actor_rates(settings: Rates, phase: Phase) -> dict[str, float]:
    """One rate for each part, where 0 freezes it."""
    rates = dict.fromkeys(ACTOR_PARTS, settings.lr)
    rates["embedding"] = 0.0 if settings.freeze_embeddings else settings.embedding_lr
    if settings.separate_memory_lr:
        rates |= dict.fromkeys(_MEMORY_PARTS, settings.memory_lr)
    slowed = ("encoder",) if phase.name == "joint" and phase.frozen_rate else ()
    return rates | dict.fromkeys((*_FROZEN[phase.name], *slowed), phase.frozen_rate)


def critic_rates(settings: Rates) -> dict[str, float]:
    return {"critic_encoder": settings.critic_encoder_lr, "critic_head": settings.critic_lr}


def _returned(given: object, before: Phase) -> Phase:
    if given is None:
        return before
    name, rate = given if isinstance(given, tuple | list) and len(given) == 2 else (given, 0.0)
    if name not in PHASES or not checks.is_number(rate) or not checks.NON_NEGATIVE.holds(rate):
        raise ConfigError(
            f"unfreeze_epoch's function returned {given!r}; it must return None, one of "
            f"{', '.join(PHASES)}, or that and a rate"
        )
    return Phase(name, float(rate))
