"""What a backend supplies so that the shared learners train on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ArgumentTypeError
from rlnn_core.ranks import Ranks
from rlnn_core.records import Loss

R = TypeVar("R")

Module: TypeAlias = Any
"""A native module: `torch.nn.Module`, `flax.nnx.Module` or `mlx.nn.Module`."""

Forward: TypeAlias = Callable[..., Array]
"""A network as a pure function: `forward(engine, weights, *inputs)`, with weights by name."""

CLIP_EPS = 1e-6
"""Gradients are scaled by max_grad_norm / (norm + CLIP_EPS) where that is below 1."""


@dataclass(frozen=True, kw_only=True)
class Adam:
    """AdamW with bias correction. Every setting is stated, as the frameworks' defaults differ.

    Args:
        beta1: The decay of the gradient's running mean.
        beta2: The decay of its running mean square.
        eps: Added to the root of that mean square.
        weight_decay: Each step shrinks the weights by this times the learning rate.
        max_grad_norm: A longer gradient is scaled down to this.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = float("inf")

    def __post_init__(self) -> None:
        checks.settings(self, beta1=checks.BELOW_ONE, beta2=checks.BELOW_ONE, eps=checks.POSITIVE)
        checks.settings(self, weight_decay=checks.NON_NEGATIVE, max_grad_norm=checks.POSITIVE_LIMIT)


def rounding_factor(xp: Namespace, settings: Adam, step: Array) -> Array:
    """What the learning rate needs if Adam takes its 1 − βᵗ in float32, as optax and MLX do.

    That loses three digits on the first steps, which is enough to part two runs of PPO.
    """
    t = xp.astype(step, xp.float32)

    def rounded_over_exact(beta: float) -> Array:
        return (1 - beta**t) / -xp.expm1(t * math.log(beta)) if beta else xp.ones_like(t)

    return rounded_over_exact(settings.beta1) / xp.sqrt(rounded_over_exact(settings.beta2))


def rate_factor(factors: Sequence[float] | None, name: str) -> float:
    """For the parameter `<module's index>.<name>`."""
    return 1.0 if factors is None else factors[int(name.partition(".")[0])]


def require_module(module: object, base: type, name: str, spelling: str) -> None:
    if not isinstance(module, base):
        kind = type(module)
        raise ArgumentTypeError(
            f"{name} must be a {spelling} on this backend, got {kind.__module__}.{kind.__name__}"
        )


class Optimizer(Protocol):
    """A native optimiser, tied to the modules that it trains."""

    def minimize(
        self,
        loss_fn: Callable[..., Loss[Array]],
        learning_rate: Array,
        *,
        max_grad_norm: Array = None,
    ) -> tuple[Loss[Array], Array]:
        """Take one step on `loss_fn(*modules)`. Returns the loss and the unclipped norm.

        `max_grad_norm` replaces `Adam`'s for this step.
        """

    def accumulate(self, loss_fn: Callable[..., Loss[Array]]) -> Loss[Array]:
        """Add the gradient of `loss_fn(*modules)` to a sum. The optimiser needs `accumulates`."""

    def apply(self, learning_rate: Array) -> Array:
        """Take one step on that sum, and clear it. Returns its unclipped norm."""

    def moments(self) -> dict[str, HostArray]:
        """`steps`, and for each trained parameter `<module's index>.<name>.m` and `.v`.

        They may share memory with the optimiser, and so change at its next step.
        """

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        """Put back all that `moments` gave, on this backend or another."""


@runtime_checkable
class Runtime(Protocol):
    """A framework's modules, optimiser and compiler, on one device."""

    engine: BaseEngine
    device: str
    compiles: bool
    """Whether `stage` compiles, and so pays again for each new shape."""

    ranks: Ranks
    layer_type: type
    """A native module class that calls `forward`, and has the four array methods of `Layer`."""

    def parallel(self) -> "Runtime":
        """A runtime over the launcher's ranks, whose optimisers add up their gradients.

        On JAX it is over this process's devices instead, and `split` divides the work.
        """

    def split(self, arrays: R) -> R:
        """In staged code, a tree of arrays with their rows spread over the devices."""

    def total(self, array: Array) -> Array:
        """The sum over ranks of a constant."""

    def asarray(self, array: HostArray) -> Array:
        """A copy of `array` on the device."""

    def module(self, forward: Forward, weights: Mapping[str, HostArray]) -> Module:
        """A native module that holds `weights` as its parameters, and calls `forward`."""

    def adopt(self, module: Module, name: str) -> Module:
        """A user's module, moved to the device and put in evaluation mode. Errors call it `name`.

        Dropout and batch statistics would make one policy give two probabilities to one action.
        """

    def clone(self, module: Module, *, trains: bool = False) -> Module:
        """A copy that shares only frozen weights with `module`, and that itself `trains` or not."""

    def weights(self, module: Module, *, trained: bool = False) -> dict[str, HostArray]:
        """A copy of a native module's parameters and buffers, or only of those `trained`."""

    def identities(self, module: Module) -> set[int]:
        """One number for each trained parameter, the same in every module that shares it."""

    def set_weights(self, module: Module, weights: Mapping[str, HostArray]) -> None:
        """Overwrite those named, keeping their dtypes. Staged code sees the change."""

    def blend(self, target: Module, source: Module, tau: Array) -> None:
        """target ← τ · source + (1 − τ) · target, for a clone. What does not train is copied."""

    def advice(self) -> str | None:
        """What the user could change to train much faster here, if anything."""

    def optimizer(
        self,
        modules: Sequence[Module],
        settings: Adam,
        *,
        accumulates: bool = False,
        rate_factors: Sequence[float] | None = None,
    ) -> Optimizer:
        """One optimiser over all of `modules`. A parameter that they share is stepped once.

        `rate_factors` scales the learning rate for each module, by at most 1.
        """

    def stage(
        self,
        fn: Callable[..., R],
        *holders: Module | Optimizer,
        compiled: bool = True,
        in_place: bool = False,
    ) -> Callable[..., R]:
        """`lambda *inputs: fn(*holders, *inputs)`, compiled where the framework gains by it.

        `fn` may change its holders and nothing else, and must reach them through its arguments.
        Inputs are trees of native or NumPy arrays. Outputs carry no gradient. With `in_place`,
        the holders' old arrays may be reused for their new ones, which a large model needs.
        """


@runtime_checkable
class Repeating(Protocol):
    """A runtime whose compiler can hold a loop of training steps, which spares a call for each."""

    def repeat(
        self, fn: Callable[..., R], holders: Sequence[Module | Optimizer], inputs: object
    ) -> R:
        """In staged code, `fn(*holders, row)` for each row of `inputs`, with outputs stacked."""


@runtime_checkable
class Broadcasts(Protocol):
    def broadcast(self, module: Module) -> None:
        """Give `module` rank 0's weights, in place and an array at a time."""


def as_on_rank_zero(runtime: Runtime, module: Module) -> Module:
    """`module`, given rank 0's weights."""
    if runtime.ranks.size > 1 and isinstance(runtime, Broadcasts):
        runtime.broadcast(module)
    elif runtime.ranks.size > 1:
        runtime.set_weights(module, runtime.ranks.first(lambda: runtime.weights(module)))
    return module
