"""SAC's automatic entropy weight."""

import math
from typing import Generic, Literal, NamedTuple

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.blocks.controller import Controller
from rlnn_core.errors import ShapeError
from rlnn_core.maths.adam import adamw_step


class EntropyTunerState(NamedTuple, Generic[A]):
    """All that an `EntropyTuner` has learnt, as scalar arrays: saving this saves the tuner.

    - `log_alpha`: the logarithm of the entropy's weight.
    - `first_moment`, `second_moment`: AdamW's running means of the gradient and of its square.
    - `steps`: how many steps it has taken.
    """

    log_alpha: A
    first_moment: A
    second_moment: A
    steps: A


class EntropyTuner(Controller[EntropyTunerState[Array]]):
    """Learns the weight α of an entropy bonus (Haarnoja et al. 2018).

    AdamW moves log α to minimise −f · mean(log_probs + target_entropy), where `objective` makes f
    either α or log α. So α rises while the entropy, −mean(log_probs), is below the target. For a
    discrete policy, pass minus its exact entropy as `log_probs`. They get no gradient.

    `update` and `alpha` keep the state in `self.state`, for eager code. Compiled code holds the
    state itself, with the pure `init` and `step`.

    - `lr`, `weight_decay`, `eps`: AdamW's learning rate, decay, and guard against dividing by 0.
    - `initial_alpha`: the first α.
    - `device`: where the state is kept, if not on the backend's default device.
    """

    def __init__(
        self,
        lr: float = 3e-4,
        device: object = None,
        *,
        weight_decay: float = 0.0,
        eps: float = 1e-8,
        objective: Literal["alpha", "log_alpha"] = "alpha",
        initial_alpha: float = 1.0,
    ) -> None:
        checks.choice("objective", objective, ("alpha", "log_alpha"))
        self.lr = checks.number("lr", lr, checks.NON_NEGATIVE)
        self.weight_decay = checks.number("weight_decay", weight_decay, checks.NON_NEGATIVE)
        self.eps = checks.number("eps", eps, checks.POSITIVE)
        self.objective = objective
        self.initial_alpha = checks.number("initial_alpha", initial_alpha, checks.POSITIVE)
        super().__init__(device)

    def init(self) -> EntropyTunerState[Array]:
        start, zero = self._scalar(math.log(self.initial_alpha)), self._scalar
        return EntropyTunerState(start, zero(0), zero(0), zero(0, "int32"))

    def step(
        self, state: EntropyTunerState[Array], log_probs: Array, target_entropy: float
    ) -> tuple[EntropyTunerState[Array], Array]:
        """The next state, and the loss from before the step. `log_probs` may have any shape."""
        return self._advance(
            lambda state, x: self._step(state, x, target_entropy), state, "log_probs", log_probs
        )

    def alpha(self) -> float:
        """The current weight. Compiled code would freeze it: use exp(state.log_alpha) there."""
        return math.exp(self._read("alpha", self.state.log_alpha))

    def update(self, log_probs: Array, target_entropy: float) -> float:
        """Take one step, and return the loss from before it. An error leaves the state alone."""
        return self._commit(self.step, log_probs, target_entropy)

    def _step(
        self, state: EntropyTunerState[Array], log_probs: Array, target_entropy: float
    ) -> tuple[EntropyTunerState[Array], Array]:
        call = Call(log_probs=log_probs, **dict(zip(EntropyTunerState._fields, state, strict=True)))
        xp, size = call.xp, math.prod(call.shape)
        if size == 0:
            raise ShapeError(f"log_probs is empty, of shape {tuple(call.shape)}; skip this step")
        target = call.setting("target_entropy", target_entropy, checks.FINITE)
        surplus = -(xp.sum(call.constant("log_probs")) / size + target)
        gradient = xp.astype(surplus, state.log_alpha.dtype)
        if self.objective == "alpha":
            loss = gradient = xp.exp(state.log_alpha) * gradient
        else:
            loss = state.log_alpha * gradient
        steps = state.steps + 1
        log_alpha, moments = adamw_step(
            xp,
            state.log_alpha,
            gradient,
            (state.first_moment, state.second_moment),
            steps,
            lr=self.lr,
            weight_decay=self.weight_decay,
            eps=self.eps,
        )
        return EntropyTunerState(log_alpha, *moments, steps), loss
