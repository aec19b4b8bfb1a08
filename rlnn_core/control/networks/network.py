"""What the five networks share: native modules, their optimiser, and staging."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import Bound
from rlnn_core.arguments.value_checks import SWITCH, refuse
from rlnn_core.arrays import Array, HostArray
from rlnn_core.control.networks.layout import Layout
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, ShapeError, TracingError
from rlnn_core.records import Loss
from rlnn_core.runtime import trainable
from rlnn_core.runtime.contract import Adam, Module, as_on_rank_zero
from rlnn_core.runtime.default import start_runtime
from rlnn_core.runtime.trainable import Modules, Moments, Trainable
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import RandomStream, State, nested, part_of, require_layout
from rlnn_core.storage.tensors import read_tensors, write_tensors
from rlnn_core.trees import map_leaves, named_leaves

R = TypeVar("R")
_SETTINGS = ("alpha", "tau", "config")


class Network(Bound):
    """Methods that only compute are differentiable. Those that train are staged on first use."""

    _layout: Layout | None = None
    """Set by a learner whose rows hold more than one plain field."""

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
        if targets:
            modules |= {f"target_{name}": runtime.clone(modules[name]) for name in trained}
        self._trainable = Trainable(runtime, modules)
        self._trainable.start_optimizer(trained, adam or Adam())
        vars(self).update(modules)
        self._rng = np.random.default_rng(checks.whole_number("seed", seed))
        self._steps: dict[tuple[object, ...], Callable[..., Any]] = {}
        self._is_view = False
        self.set_learning_rate(learning_rate)

    def __repr__(self) -> str:
        trained = ", ".join(self._trainable.trained)
        place = f"{self.engine.name} ({self._runtime.device})"
        return (
            f"<{type(self).__name__} of {trained} on {place}, learning_rate={self.learning_rate:g}>"
        )

    def __setstate__(self, state: dict[str, Module]) -> None:
        vars(self).update(state)
        if "_trainable" not in state:  # Release 0.1.0 held these apart.
            modules = {name: state[name] for name in state["_modules"]}
            self._trainable = Trainable(
                self._runtime, modules, state["_trained"], state["_optimizer"]
            )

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
        return nested(self._trainable.weights())

    def save(self, path: Location) -> None:
        """Write the weights alone, as one safetensors file."""
        write_tensors(Path(path), self.weights())

    def load(self, path: Location) -> None:
        """Read what `save` wrote. If it does not fit, nothing changes."""
        stored = read_tensors(Path(path))
        require_layout(stored, self.weights(), path)
        self._trainable.set_weights(stored)

    def _with(self, modules: Modules, **held: object) -> Self:
        """This network with other modules, such as those that a compiler has traced."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        vars(twin).update(modules, **held)
        return twin

    def _as_view(self, traced: Trainable, rate: Array) -> Self:
        return self._with(traced.modules, _trainable=traced, _rate=rate, _is_view=True)

    def _repeat(self, fn: Callable[[Self, Any], R], inputs: object) -> R:
        """In staged code, `fn(self, row)` for each row of `inputs`, as one compiled loop."""
        return self._trainable.repeat(lambda x, row: fn(self._as_view(x, self._rate), row), inputs)

    def _fed(self, observations: Array) -> Any:
        """What a module is given of these rows."""
        layout = self._layout
        return observations if layout is None else layout.fields(self.engine.xp, observations)

    def _with_target(self) -> Self:
        """This network, computing with its target copies."""
        return self._with({name: vars(self)[f"target_{name}"] for name in self._trainable.trained})

    def _run(self, fn: Callable[..., R], **arguments: object) -> R:
        if self._is_view:
            return fn(**arguments)
        return super()._run(lambda **arrays: fn(**self._entering(arrays)), **arguments)

    def _train(self, rule: Callable[..., R], *others: object, **arguments: object) -> R:
        """`rule(self, *others, **arguments)`, which may change this network's weights."""
        if self._is_view:
            return rule(self, *others, **arguments)

        def step(**arrays: object) -> R:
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
        def loss(modules: Modules) -> Loss[Array]:
            return loss_fn(self._with(modules, _is_view=True))

        return self._trainable.minimize(loss, self._rate, max_grad_norm)

    def _require_apart(self, critic: object) -> None:
        if isinstance(critic, Network) and self._identities & critic._identities:
            raise ArgumentValueError(
                "the actor shares trained weights with a critic, so its step could raise Q by "
                "changing the critic; give each its own layers, or freeze the shared ones"
            )

    def _blend_targets(self, tau: Array) -> None:
        modules = self._trainable.modules
        for name in self._trainable.trained:
            self._runtime.blend(modules[f"target_{name}"], modules[name], tau)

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

    def _constant(self, leaf: object) -> object:
        if isinstance(leaf, float):
            return self._runtime.asarray(np.array(leaf, "f"))
        return leaf if leaf is None else self.engine.stop_gradient(leaf)

    def _entering(self, arguments: dict[str, Array]) -> dict[str, Array]:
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
        placed: dict[str, Array] = map_leaves(self._from_host, arguments)
        return placed

    def _from_host(self, leaf: object) -> object:
        if not self.engine.owns(leaf):
            return leaf
        values = self.engine.to_numpy(leaf)
        return self._runtime.asarray(values.astype("f") if values.dtype.kind == "f" else values)


class TrainingState:
    """All that a network needs to go on training."""

    def __init__(self, network: Network) -> None:
        self._trainable, self._stream = network._trainable, RandomStream(network._rng)

    def state(self) -> State:
        steps, moments = self._trainable.moments()
        adam = {"steps": steps, **nested({str(i): x for i, x in enumerate(moments.values())})}
        weights = nested(self._trainable.weights())
        return nested({"weights": weights, "adam": adam, "rng": self._stream.state()})

    def restore(self, state: State) -> None:
        moments = {x: part_of(state, f"adam.{i}") for i, x in enumerate(self._trainable.trained)}
        self._trainable.set_weights(part_of(state, "weights"))
        self._trainable.set_moments(Moments(state["adam.steps"], moments))
        self._stream.restore(part_of(state, "rng"))


def stage(fn: Callable[..., R], *networks: Network, only: Sequence[str] = ()) -> Callable[..., R]:
    """`lambda *inputs: fn(*networks, *inputs)` as one compiled function.

    With `only`, it may read those modules and train none, which makes each call cheaper.
    """

    def with_views(*arguments: Module) -> R:
        rates, *inputs = arguments[len(networks) :]
        views = [
            network._as_view(traced, rate)
            for network, traced, rate in zip(networks, arguments, rates, strict=False)
        ]
        return fn(*views, *inputs)

    staged = trainable.stage(
        with_views, *(x._trainable for x in networks), trains=not only, only=only
    )
    return lambda *inputs: staged([None if only else x._rate for x in networks], *inputs)
