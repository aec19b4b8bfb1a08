"""What a backend supplies so that the shared maths runs on its arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from rlnn_core.arrays import Array, HostArray, Kind
from rlnn_core.engine import vocabulary_slices
from rlnn_core.errors import BackendError
from rlnn_core.trees import join_leaves, map_leaves, named_leaves

if TYPE_CHECKING:
    from pathlib import Path

    from rlnn_core.config.language import LoRAConfig
    from rlnn_core.control.deployment import Deployment
    from rlnn_core.language.protocols import LoadOptions, PlainModel, PretrainedModel
    from rlnn_core.runtime.contract import Runtime


@runtime_checkable
class Engine(Protocol):
    """All that a new backend must write. `BaseEngine` lists what it may add."""

    @property
    def name(self) -> str: ...

    @property
    def xp(self) -> Any:
        """A namespace that follows the array API standard, 2024.12 or later."""

    def owns(self, value: object) -> bool:
        """Whether `value` is one of this framework's arrays, traced or not."""

    def from_numpy(self, array: HostArray) -> Array:
        """A native array that shares no memory with `array`, on the default device."""

    def to_numpy(self, array: Array) -> HostArray:
        """The values of `array`, with bfloat16 widened to float32. May share its memory."""

    def stop_gradient(self, array: Array) -> Array:
        """The same values, as a constant."""


class BaseEngine(ABC):
    """An `Engine` with a default for every optional member.

    A subclass sets its `name` and its array namespace `xp`, and writes the four abstract methods.
    With `value_and_grad` it has gradients and can train, and `runtime` brings native training.
    The hot operations are written in `xp` here, and a backend may replace any with a kernel.
    """

    name: str
    xp: Any
    chosen_device: str | None = None
    """Set only inside `on_device`."""
    untrainable = "it has no value_and_grad; use one such as torch, jax or mlx"
    """Why it has no runtime, if it has none."""
    compiles_each_operation = False
    """Whether eager code compiles for each new shape. The suite then compiles large calls whole."""

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def from_numpy(self, array: HostArray) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> HostArray: ...

    @abstractmethod
    def stop_gradient(self, array: Array) -> Array: ...

    def __repr__(self) -> str:
        return f"<rlnn engine {self.name!r}>"

    def value_and_grad(
        self, fn: Callable[[Array], tuple[Array, Any]], x: Array
    ) -> tuple[tuple[Array, Any], Array]:
        """`fn(x)`, a scalar and a tree of other arrays, with the scalar's gradient for `x`."""
        raise BackendError(f"the {self.name} backend has no gradients; use torch, jax or mlx")

    def compile(self, fn: Callable[..., Any], *, generate_code: bool = True) -> Callable[..., Any]:
        """`fn`, from arrays to a list, as one graph: only traced, unless `generate_code`."""
        raise BackendError(f"the {self.name} backend has no compiler")

    def vmap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` of arrays, mapped over their first axis."""
        raise BackendError(f"the {self.name} backend has no vmap")

    def tune_for_tiny_arrays(self) -> None:  # noqa: B027
        """Favour start-up over throughput for the rest of this process, which has just begun."""

    def runtime(self, device: str | None = None) -> Runtime:
        """Modules, optimisers and a compiler on `device`, by default the best one."""
        raise BackendError(f"the {self.name} backend cannot train: {self.untrainable}")

    def language_model(self, folder: Path, options: LoadOptions, device: str) -> PretrainedModel:
        """The Hugging Face model in `folder`, as a native module."""
        raise BackendError(f"the {self.name} backend loads no language models; pass model=")

    def plain_language_model(self, model: object, lora: LoRAConfig) -> PlainModel | None:
        """`model` wrapped in place, if it is of a library that this backend knows."""
        return None

    def export_policy(self, policy: Deployment, path: Path) -> None:
        """Write `policy` as a file that runs without rlnn."""
        raise BackendError(
            f"the {self.name} backend exports no policies; save a checkpoint, and run "
            "rlnn export CHECKPOINT, which loads it with Torch"
        )

    def overrides(self, member: str) -> bool:
        """Whether this engine brings its own `member`, such as `runtime`."""
        own = getattr(self, member)
        return getattr(own, "__func__", own) is not getattr(BaseEngine, member)

    def version(self) -> str:
        """The framework's version."""
        return str(getattr(self.xp, "__version__", "unknown"))

    def devices(self) -> Sequence[str]:
        """The names of the devices present, best first."""
        return ["cpu"]

    @contextmanager
    def on_device(self, device: str | None) -> Iterator[None]:
        """For the conformance suite: `from_numpy` and `runtime` use it, at full precision."""
        before, self.chosen_device = self.chosen_device, self.device_name(device)
        try:
            yield
        finally:
            self.chosen_device = before

    def to_device(self, array: Array, device: Any) -> Array:
        """`array` on `device`: one of `devices()`, or the framework's own device object."""
        self.device_name(device)
        return array

    def beside(self, array: Array, like: Array) -> Array:
        """`array` on the device of `like`."""
        return array

    def device_name(self, device: str | None) -> str:
        """The entry of `devices()` that `device` means: `cuda` means `cuda:0`, None the best."""
        present, device = self.devices(), self.chosen_device if device is None else device
        for name in present:
            if device in (None, name, name.partition(":")[0], f"{name}:0"):
                return name
        raise BackendError(
            f"device {device!r} is not present for {self.name}; choose from {', '.join(present)}"
        )

    def is_concrete(self, array: Array) -> bool:
        """Whether the values of `array` can be read now. False under a compiler or `vmap`."""
        return True

    def is_constant(self, array: Array) -> bool:
        """Whether it is certain that no derivative is being taken through `array`."""
        return False

    def kind(self, array: Array) -> Kind:
        """The kind of `array`'s dtype."""
        if self.xp.isdtype(array.dtype, "real floating"):
            return "float"
        if self.xp.isdtype(array.dtype, "integral"):
            return "integer"
        return "bool" if array.dtype == self.xp.bool else "other"

    def arange(self, count: int, like: Array) -> Array:
        """The integers from 0 up to `count`, on the device of `like`."""
        return self.xp.arange(count, device=getattr(like, "device", None))

    def zero(self, like: Array) -> Array:
        """A scalar 0 of `like`'s dtype, which can meet it on its device."""
        return self.xp.zeros((), dtype=like.dtype)

    def as_index(self, array: Array) -> Array:
        """Whole numbers in the signed dtype that the framework indexes with."""
        return self.xp.astype(array, self.xp.int64, copy=False)

    def reverse_scan(self, x: Array, decay: Array) -> Array:
        """y_t = x_t + decay_t · y_{t+1} along the last axis, for constants of one shape and dtype.

        A zero decay is a cut: nothing crosses it, not even a NaN. This default doubles its reach
        on each of log2(T) passes.
        """
        xp = self.xp
        reach = 1
        while reach < x.shape[-1]:
            head = decay[..., :-reach]
            joined = head != 0
            carried = head * xp.where(joined, x[..., reach:], 0.0)
            onward = head * xp.where(joined, decay[..., reach:], 0.0)
            x = xp.concat([x[..., :-reach] + carried, x[..., -reach:]], axis=-1)
            decay = xp.concat([onward, decay[..., -reach:]], axis=-1)
            reach *= 2
        return x

    def scan(
        self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any
    ) -> tuple[Any, Any]:
        """`carry, outputs[t] = step(carry, inputs[t])` along the first axis, for trees of arrays.

        It gives the last carry and the stacked outputs. Any leaf may be None, but `inputs` needs
        one array, with at least one step. A compiler unrolls this default.
        """

        def row(t: int) -> Any:
            return map_leaves(lambda x: None if x is None else x[t, ...], inputs)

        outputs = []
        for t in range(next(x.shape[0] for _, x in named_leaves(inputs) if x is not None)):
            carry, output = step(carry, row(t))
            outputs.append(output)
        return carry, join_leaves(self.xp.stack, outputs)

    def fused(
        self, name: str, arrays: Sequence[Array], settings: Sequence[Any]
    ) -> Sequence[Array] | None:
        """The outputs of the function called `name` from one kernel, or None to decline.

        The settings are sound, and the arrays unchecked. Decline anything irregular, and any value
        that a check would refuse: the shared maths then deals with it.
        """
        return None

    def log_softmax(self, logits: Array) -> Array:
        """Normalised log-probabilities along the last axis."""
        xp = self.xp
        shifted = logits - xp.max(self.stop_gradient(logits), axis=-1, keepdims=True)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))

    def softmax(self, logits: Array) -> Array:
        """Probabilities along the last axis."""
        return self.xp.exp(self.log_softmax(logits))

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        """x · weightᵀ + bias, with `weight` as [outputs, inputs]."""
        return x @ self.xp.matrix_transpose(weight) + bias

    def linear_scores(
        self, head: vocabulary_slices.Head, counted: Array, entropy: bool, frozen: bool
    ) -> tuple[Array, Array]:
        """Each token's log-probability, and its entropy if asked. Others may be any finite number.

        This default holds one slice of logits at a time, but autodiff keeps them all: a kernel
        brings its own backward pass, and skips what is not `counted`. A `frozen` layer has already
        been through `stop_gradient`.
        """
        log_probs, spread, _ = vocabulary_slices.forward(
            self.xp, head, entropy, vocabulary_slices.CPU_TILE
        )
        return log_probs, spread

    def scores_with_gradient(
        self,
        head: vocabulary_slices.Head,
        counted: Array,
        objective: vocabulary_slices.Objective,
        entropy: bool,
        frozen: bool,
    ) -> Sequence[Array] | None:
        """`linear_scores` as constants, and a zero that has the gradient of `objective` of them.

        A kernel forms that gradient as it goes. None leaves the work to `linear_scores`.
        """
        return None

    def in_blocks(self, fn: Callable[..., Array], arrays: Sequence[Array], rows: int) -> Array:
        """`fn(*arrays)`, for a function that treats each row alone, on so many `rows` at a time."""
        total = arrays[0].shape[0]
        parts = (slice(start, min(start + rows, total)) for start in range(0, total, rows))
        return self.xp.concat([fn(*(x[part, ...] for x in arrays)) for part in parts], axis=0)

    def relu(self, x: Array) -> Array:
        """max(x, 0), whose gradient at 0 is 0. A NaN comes through."""
        return self.xp.where(x <= 0, 0.0, x)

    def tanh(self, x: Array) -> Array:
        """As a network's activation."""
        return self.xp.tanh(x)

    def linear_relu(self, x: Array, weight: Array, bias: Array) -> Array:
        return self.relu(self.linear(x, weight, bias))

    def conv2d(self, images: Array, weight: Array, bias: Array, stride: int) -> Array:
        """An unpadded cross-correlation of [batch, height, width, channels].

        `weight` is [outputs, height, width, channels].
        """
        xp, (outputs, height, width, _) = self.xp, weight.shape
        rows, columns = images.shape[1] - height + 1, images.shape[2] - width + 1
        patches = [
            images[:, top : top + rows : stride, left : left + columns : stride, :]
            for top in range(height)
            for left in range(width)
        ]
        return self.linear(xp.concat(patches, axis=-1), xp.reshape(weight, (outputs, -1)), bias)
