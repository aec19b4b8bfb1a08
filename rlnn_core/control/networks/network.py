"""What the five networks share: native modules, their optimiser, and staging."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import Bound
from rlnn_core.arguments.value_checks import SWITCH, refuse
from rlnn_core.arrays import Array, HostArray
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, ShapeError, TracingError
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Module, as_on_rank_zero, start_runtime
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import RandomStream, State, nested, part_of, require_layout
from rlnn_core.storage.tensors import read_tensors, write_tensors
from rlnn_core.trees import map_leaves, named_leaves

R = TypeVar("R")
_SETTINGS = ("alpha", "tau", "config")


class Network(Bound):
    """Methods that only compute are differentiable. Those that train are staged on first use."""

    def __init__(
        self,
        trained: Mapping[str, Module],
        *,
        targets: bool,
        learning_rate: float,
        adam: Adam | None,
        seed: int = 0,
        device: str | None,
        data_parallel: bool = False,
    ) -> None:
        if not isinstance(adam, Adam | None):
            raise ArgumentTypeError(f"adam must be an Adam(...), got {adam!r}")
        self._runtime = runtime = start_runtime(self.engine, device, data_parallel=data_parallel)
        modules = {k: as_on_rank_zero(runtime, runtime.adopt(x, k)) for k, x in trained.items()}
        self._identities = set().union(*map(runtime.identities, modules.values()))
        if not self._identities:
            raise ArgumentValueError(f"{' and '.join(modules)} has no weight that trains")
        self._optimizer = runtime.optimizer(list(modules.values()), adam or Adam())
        self._trained = tuple(modules)
        if targets:
            modules |= {f"target_{name}": runtime.clone(modules[name]) for name in trained}
        vars(self).update(modules)
        self._modules = tuple(modules)
        self._rng = np.random.default_rng(checks.whole_number("seed", seed))
        self._steps: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._is_view = False
        self.set_learning_rate(learning_rate)

    @property
    def learning_rate(self) -> float:
        return self._learning_rate

    def set_learning_rate(self, learning_rate: float) -> None:
        """It reaches staged code as an array, so a schedule compiles nothing again."""
        rate = checks.number("learning_rate", learning_rate, checks.NON_NEGATIVE)
        if rate != vars(self).get("_learning_rate"):
            self._learning_rate, self._rate = rate, self._runtime.asarray(np.array(rate, "f"))

    def weights(self) -> dict[str, HostArray]:
        """A copy of every module's weights, the targets' too, as `module.weight`."""
        return nested({name: self._runtime.weights(getattr(self, name)) for name in self._modules})

    def save(self, path: Location) -> None:
        """Write the weights alone, as one safetensors file."""
        write_tensors(Path(path), self.weights())

    def load(self, path: Location) -> None:
        """Read what `save` wrote. If it does not fit, nothing changes."""
        stored = read_tensors(Path(path))
        require_layout(stored, self.weights(), path)
        self._set_weights(stored)

    def _set_weights(self, weights: Mapping[str, HostArray]) -> None:
        for name in self._modules:
            self._runtime.set_weights(getattr(self, name), part_of(weights, name))

    def _with(self, **held: Any) -> Self:
        """This network inside staged code, where a compiler has replaced what it holds."""
        view = copy.copy(self)
        vars(view).update(held, _is_view=True)
        return view

    def _with_target(self) -> Self:
        """This network, computing with its target copies."""
        twin = copy.copy(self)
        vars(twin).update({name: vars(self)[f"target_{name}"] for name in self._trained})
        return twin

    def _run(self, fn: Callable[..., R], **arguments: Any) -> R:
        if self._is_view:
            return fn(**arguments)
        return super()._run(lambda **arrays: fn(**self._entering(arrays)), **arguments)

    def _train(self, rule: Callable[..., R], *others: object, **arguments: Any) -> R:
        """`rule(self, *others, **arguments)`, which may change this network's weights."""
        if self._is_view:
            return rule(self, *others, **arguments)

        def step(**arrays: Any) -> R:
            for name, leaf in named_leaves(arrays):
                if self.engine.owns(leaf) and not self.engine.is_concrete(leaf):
                    raise TracingError(
                        f"{name} is traced, but a training step changes its network and compiles "
                        "itself; call it outside your own jit or compile"
                    )
            arrays = map_leaves(self._constant, arrays)
            networks = [other for other in others if isinstance(other, Network)]
            if len(networks) < len(others):  # Nothing is known of a stranger's state.
                return rule(self, *others, **arrays)
            if (key := (rule, *others)) not in self._steps:
                self._steps[key] = stage(lambda *x: rule(*x[:-1], **x[-1]), self, *networks)
            result: R = self._steps[key](arrays)
            return result

        return self._run(step, **arguments)

    def _minimize(
        self, loss_fn: Callable[[Self], Loss[Array]], max_grad_norm: Array = None
    ) -> tuple[Loss[Array], Array]:
        def loss(*modules: Module) -> Loss[Array]:
            return loss_fn(self._with(**dict(zip(self._trained, modules, strict=True))))

        return self._optimizer.minimize(loss, self._rate, max_grad_norm=max_grad_norm)

    def _require_apart(self, critic: object) -> None:
        if isinstance(critic, Network) and self._identities & critic._identities:
            raise ArgumentValueError(
                "the actor shares trained weights with a critic, so its step could raise Q by "
                "changing the critic; give each its own layers, or freeze the shared ones"
            )

    def _blend_targets(self, tau: Array) -> None:
        for name in self._trained:
            self._runtime.blend(vars(self)[f"target_{name}"], getattr(self, name), tau)

    def _update_targets(self, tau: float) -> None:
        self._train(Network._blend_targets, tau=checks.number("tau", tau, checks.UNIT))

    def _noise(self, like: Array, *, uniform: bool = False) -> Array:
        """One draw for each row of logits, or a normal for each entry of a mean."""
        if not self.engine.is_concrete(like):
            raise TracingError("a compiler would freeze this draw; pass noise= in traced code")
        shape = tuple(like.shape)
        draw = (
            self._rng.random(shape[:-1], "f") if uniform else self._rng.standard_normal(shape, "f")
        )
        return self._runtime.asarray(draw)

    def _constant(self, leaf: Any) -> Any:
        if isinstance(leaf, float):
            return self._runtime.asarray(np.array(leaf, "f"))
        return leaf if leaf is None else self.engine.stop_gradient(leaf)

    def _entering(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Checks what a module would take on trust, and moves host data to its device."""
        engine = self.engine
        for name, x in arguments.items():
            if not (x is None or name in _SETTINGS or engine.owns(x)):
                raise ArgumentTypeError(
                    f"{name} must be a {engine.name} array or TensorData, got {type(x).__name__}"
                )
            if SWITCH.on and engine.owns(x) and engine.is_concrete(x):
                values = engine.to_numpy(engine.stop_gradient(x))
                refuse(name, values, ~np.isfinite(values), "finite")
        if "observations" in arguments and arguments["observations"].ndim < 2:
            shape = tuple(arguments["observations"].shape)
            raise ShapeError(f"observations must be [batch, ...], got shape {shape}")
        if not SWITCH.from_host:
            return arguments
        placed: dict[str, Any] = map_leaves(self._from_host, arguments)
        return placed

    def _from_host(self, leaf: Any) -> Any:
        if not self.engine.owns(leaf):
            return leaf
        values = self.engine.to_numpy(leaf)
        return self._runtime.asarray(values.astype("f") if values.dtype.kind == "f" else values)


class TrainingState:
    """All that a network needs to go on training."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def state(self) -> State:
        network = self._network
        parts = {"adam": network._optimizer.moments(), "rng": RandomStream(network._rng).state()}
        return nested({"weights": network.weights(), **parts})

    def restore(self, state: State) -> None:
        self._network._set_weights(part_of(state, "weights"))
        self._network._optimizer.set_moments(part_of(state, "adam"))
        RandomStream(self._network._rng).restore(part_of(state, "rng"))


def stage(fn: Callable[..., R], *networks: Network, only: Sequence[str] = ()) -> Callable[..., R]:
    """`lambda *inputs: fn(*networks, *inputs)` as one compiled function.

    With `only`, it may read those modules and train none, which makes each call cheaper.
    """
    names = [only or (*network._modules, "_optimizer") for network in networks]
    holders = [getattr(net, name) for net, own in zip(networks, names, strict=True) for name in own]

    def rebuilt(*arguments: Any) -> R:
        held, (rates, *inputs) = iter(arguments), arguments[len(holders) :]
        views = [
            network._with(**{name: next(held) for name in own}, _rate=rate)
            for network, own, rate in zip(networks, names, rates, strict=True)
        ]
        return fn(*views, *inputs)

    staged = networks[0]._runtime.stage(rebuilt, *holders)
    return lambda *inputs: staged([None if only else net._rate for net in networks], *inputs)
