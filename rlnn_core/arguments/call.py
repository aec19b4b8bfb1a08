"""The front door of every function: it finds the engine, then checks and prepares each argument."""

from typing import Generic, Literal, TypeAlias, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.value_checks import SWITCH, refuse
from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine, numpy_engine
from rlnn_core.engine.namespace import Namespace
from rlnn_core.engine.registry import engine_of
from rlnn_core.errors import ArgumentTypeError, MixedBackendsError, ShapeError
from rlnn_core.tensor_data import TensorData, wrap

A_co = TypeVar("A_co", covariant=True)
Allowed: TypeAlias = Literal["finite", "finite or -inf", "finite or NaN"]


class Call(Generic[A_co]):
    """The array arguments of one call, by name. An absent optional one is None.

    Each accessor returns its argument as a native array in at least float32, with the positions
    that do not count already replaced by 0, so that no later step can leak them.

    This is an object and not a decorator because torch.compile caches by code object: functions
    behind one wrapper would share its small allowance of recompilations.
    """

    def __init__(self, **given: A_co | None) -> None:
        arrays: dict[str, Array] = given
        self._arrays = arrays
        self._lead = lead = next(iter(arrays))
        self._host = isinstance(arrays[lead], TensorData)
        engine = numpy_engine.ENGINE if self._host else engine_of(arrays[lead])
        if engine is None:
            raise _not_an_array(lead, arrays[lead])
        self.engine: BaseEngine = engine
        self.xp: Namespace = engine.xp
        self._family = "TensorData" if self._host else engine.name
        for name, array in arrays.items():
            if array is not None and (self._host or not engine.owns(array)):
                self.add(name, array)
        self.shape: tuple[int, ...] = arrays[lead].shape
        """The shape of the first argument."""
        self.checking: bool = self._host or (
            SWITCH.on and all(engine.is_concrete(a) for a in arrays.values() if a is not None)
        )

    def add(self, name: str, array: object) -> None:
        """Take in one more array argument."""
        if self._host and isinstance(array, TensorData):
            array = array.numpy()
        elif self._host or not self.engine.owns(array):
            raise self._foreign(name, array)
        self._arrays[name] = array

    def result(self, array: Array) -> A_co:
        """`array` in the caller's own type."""
        return wrap(array) if self._host else array  # type: ignore[return-value]

    def given(self, name: str) -> bool:
        return self._arrays[name] is not None

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._required(name).shape)

    def is_bfloat16(self, name: str) -> bool:
        return hasattr(self.xp, "bfloat16") and self._required(name).dtype == self.xp.bfloat16

    def same_shape(self, *names: str) -> None:
        """Require the first argument's shape of those named, by default of all. None broadcasts."""
        for name in names or self._arrays:
            array = self._arrays[name]
            if array is not None and array.shape != self.shape:
                self.has_shape(name, self.shape)

    def has_shape(self, name: str, shape: tuple[int, ...], *, fix: str = "") -> None:
        array = self._arrays[name]
        if array is None or tuple(array.shape) == tuple(shape):
            return
        spare = [size for size in array.shape if size != 1] == [size for size in shape if size != 1]
        fix = fix or ("squeeze or add the axis of length 1" if spare else "reshape or expand it")
        raise ShapeError(
            f"{name} has shape {tuple(array.shape)}, but {self._lead} of shape {tuple(self.shape)} "
            f"needs {tuple(shape)}; rlnn never broadcasts, so {fix}"
        )

    def needs_axis(self, meaning: str) -> None:
        """Require the first argument to have at least one axis."""
        if len(self.shape) == 0:
            raise ShapeError(f"{self._lead} is a scalar, but needs a last axis for {meaning}")

    def without_last_axis(self, meaning: str) -> tuple[int, ...]:
        """The first argument's shape, less a last axis that must not be empty."""
        self.with_last_axis(self._lead, meaning, self.shape[:-1])
        return tuple(self.shape[:-1])

    def with_last_axis(
        self, name: str, meaning: str, batch: tuple[int, ...] | None = None
    ) -> tuple[int, ...]:
        """The shape of an array that must be `batch`, or the first's shape, and one more axis."""
        shape, batch = self.shape_of(name), tuple(self.shape if batch is None else batch)
        if len(shape) == 0 or shape[:-1] != batch or shape[-1] == 0:
            raise ShapeError(
                f"{name} has shape {shape}, but needs {batch} and then a last axis for {meaning}, "
                "with at least one"
            )
        return shape

    def time_axis(self, axis: int) -> int:
        """`axis`, counted from the front."""
        rank = len(self.shape)
        if not -rank <= checks.whole_number("axis", axis, least=None) < rank:
            raise ShapeError(f"axis {axis} is not in {self._lead} of shape {tuple(self.shape)}")
        return axis % rank

    def require_float(self, name: str) -> None:
        array = self._required(name)
        if array.dtype != self.xp.float32 and self.engine.kind(array) != "float":
            raise ArgumentTypeError(
                f"{name} must be floating point, got {array.dtype}; "
                "convert it, or check the order of the arguments"
            )

    def variable(self, name: str, counted: Array = None, *, allow: Allowed = "finite") -> Array:
        """A floating-point argument that gradients flow to."""
        self.require_float(name)
        return self._real(name, self._arrays[name], counted, allow, None)

    def unwidened(self, name: str) -> Array:
        """Like `variable`, but in its own dtype: it is too large to copy."""
        self.require_float(name)
        if self.checking:
            self.variable(name)
        return self._arrays[name]

    def real(self, name: str, counted: Array = None) -> Array:
        """Like `variable`, but integers and bools are welcome too."""
        return self._real(name, self._required(name), counted, "finite", None)

    def constant(
        self, name: str, counted: Array = None, *, allow: Allowed = "finite", unread: Array = None
    ) -> Array:
        """Like `real`, but it gets no gradient. The caller promises never to read `unread`."""
        array = self.engine.stop_gradient(self._required(name))
        return self._real(name, array, counted, allow, unread)

    def within(self, name: str, array: Array, allowed: checks.Range) -> Array:
        """`array`, as an accessor gave it, after a value check against a closed range."""
        if self.checking:
            values = self._values(array)
            refuse(name, values, (values < allowed.low) | (values > allowed.high), allowed.wording)
        return array

    def mask(self) -> Array:
        """The `mask` argument as bools, or None where everything counts."""
        return self.flags("mask") if self._arrays["mask"] is not None else None

    def flags(self, name: str, counted: Array = None) -> Array:
        """A bool or 0/1 argument as bools."""
        array = self._required(name)
        if array.dtype != self.xp.bool:
            self._require_real(name, array)
            if self.checking:
                values = self._values(array)
                self._refuse(name, values, (values != 0) & (values != 1), counted, "0 or 1")
            array = array != 0
        return array if counted is None else self.xp.logical_and(array, counted)

    def integers(
        self, name: str, counted: Array = None, *, least: int | None = 0, below: int | None = None
    ) -> Array:
        """An integer argument. `TensorData` may hold whole floats, float32 being its default."""
        array = self._required(name)
        kind = self.engine.kind(array)
        if kind != "integer" and not (kind == "float" and (self._host or SWITCH.from_host)):
            raise ArgumentTypeError(f"{name} must have an integer dtype, got {array.dtype}")
        if self.checking:
            values = self._values(array)
            bad = ~np.isfinite(values) | (values != np.round(values))
            expected = "a whole number"
            if least is not None:
                bad, expected = bad | (values < least), f"{expected}, at least {least}"
            if below is not None:
                bad, expected = bad | (values >= below), f"{expected}, below {below}"
            self._refuse(name, values, bad, counted, expected)
        if counted is not None:
            array = self.xp.where(counted, array, self.xp.zeros_like(array))
        return self.engine.as_index(array)

    def setting(self, name: str, value: object, allowed: checks.Range) -> float | Array:
        """A number, or a 0-d array such as a schedule gives. An array's range is a value check."""
        if type(value) is float or checks.is_number(value) or not checks.has_shape(value):
            return checks.number(name, value, allowed)
        if len(value.shape) != 0:
            raise ShapeError(f"{name} must be a scalar, got shape {tuple(value.shape)}")
        if isinstance(value, (TensorData, np.ndarray)):
            return checks.number(name, np.asarray(value)[()], allowed)
        if not self.engine.owns(value):
            raise self._foreign(name, value)
        if self.checking and self.engine.is_concrete(value):
            checks.number(name, float(self._values(value)), allowed)
        return self._widened(name, self.engine.stop_gradient(value))

    def _required(self, name: str) -> Array:
        array = self._arrays[name]
        if array is None:
            raise _not_an_array(name, None)
        return array

    def _real(
        self, name: str, array: Array, counted: Array, allow: Allowed, unread: Array
    ) -> Array:
        if array.dtype != self.xp.float32:
            array = self._widened(name, array)
        if counted is not None:
            array = self.xp.where(counted, array, 0.0)
        if self.checking:
            values = self._values(array)
            fine = np.isfinite(values)
            if not fine.all():
                if allow != "finite":
                    fine |= np.isnan(values) if allow == "finite or NaN" else np.isneginf(values)
                read = None if unread is None else ~unread
                self._refuse(name, values, ~fine, read, f"{allow} where it counts")
        return array

    def _widened(self, name: str, array: Array) -> Array:
        if array.dtype == getattr(self.xp, "float64", self.xp.float32):
            return array
        self._require_real(name, array)
        return self.xp.astype(array, self.xp.float32)

    def _require_real(self, name: str, array: Array) -> None:
        if self.engine.kind(array) == "other":
            raise ArgumentTypeError(f"{name} must hold real numbers, got dtype {array.dtype}")

    def _values(self, array: Array) -> HostArray:
        return self.engine.to_numpy(self.engine.stop_gradient(array))

    def _refuse(
        self, name: str, values: HostArray, bad: HostArray, counted: Array, expected: str
    ) -> None:
        refuse(name, values, bad if counted is None else bad & self._values(counted), expected)

    def _foreign(self, name: str, value: object) -> Exception:
        family = family_of(value)
        if family is None:
            return _not_an_array(name, value)
        return MixedBackendsError(
            f"{name} belongs to {family}, but {self._lead} to {self._family}; convert them all to "
            "one framework, for instance with TensorData.from_native(x).to_native(backend)"
        )


def family_of(value: object) -> str | None:
    """The backend that `value` belongs to, `"TensorData"`, or None if it is not an array."""
    if isinstance(value, TensorData):
        return "TensorData"
    engine = engine_of(value)
    return None if engine is None else engine.name


def _not_an_array(name: str, value: object) -> Exception:
    return ArgumentTypeError(
        f"{name} must be a backend's array or TensorData, got {type(value).__name__}; "
        "wrap plain numbers in TensorData(...)"
    )
