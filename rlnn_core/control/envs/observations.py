"""From Gymnasium's observations to the float32 rows that networks see."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from rlnn_core.arrays import Array, HostArray
from rlnn_core.control.envs.fields import MASK, PerCopy
from rlnn_core.control.networks.layout import Layout, Slot
from rlnn_core.engine import BaseEngine, numpy_engine
from rlnn_core.errors import ConfigError, EnvError, suggestion
from rlnn_core.nn.cnn import SMALLEST_SIDE
from rlnn_core.trees import Path, branch_at

Leaf: TypeAlias = "Box | Discrete[Any] | MultiDiscrete | MultiBinary"
_SMALLEST_FLOAT_IMAGE = 16


@dataclass(frozen=True)
class Field:
    """One array of an observation. Choices become one-hot, and bytes go to 0..1."""

    path: Path
    space: Leaf
    slot: Slot

    @property
    def name(self) -> str:
        return _name(self.path)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @cached_property
    def scales_bytes(self) -> bool:
        space = self.space
        return isinstance(space, Box) and space.dtype == np.uint8 and space.high.max() == 255

    @cached_property
    def choices(self) -> list[range]:
        return choices_of(self.space)

    def encode(self, engine: BaseEngine, values: Array) -> Array:
        """[batch, *shape] to a fresh [batch, *slot.shape]."""
        xp = engine.xp
        if not self.choices:
            floats = xp.astype(xp.reshape(values, (-1, *self.slot.shape)), xp.float32)
            return floats / 255 if self.scales_bytes else floats
        ids = xp.reshape(values, (-1, len(self.choices), 1))
        alike = len(set(self.choices)) == 1
        parts = [ids] if alike else [ids[:, at : at + 1, :] for at in range(len(self.choices))]
        hot = [
            xp.reshape(x == engine.arange(len(own), x) + own.start, (-1, x.shape[1] * len(own)))
            for x, own in zip(parts, self.choices, strict=False)
        ]
        return xp.astype(hot[0] if alike else xp.concat(hot, axis=1), xp.float32)

    def checked(self, values: object, copies: int | None) -> HostArray:
        """A batch of this field, as an environment gave it."""
        which = f"the observation's {self.name}" if self.path else "the observation"
        try:
            array = np.asarray(values)
        except ValueError:
            raise EnvError(f"{which} has mixed shapes, but its space is {self.space}") from None
        if array.shape != (copies or len(np.atleast_1d(array)), *self.shape) or (
            array.dtype.kind not in "biuf"
        ):
            raise EnvError(
                f"{which} has shape {array.shape[1:]} and dtype {array.dtype}, but its space is "
                f"{self.space}"
            )
        return array

    def pack(self, encoded: HostArray) -> HostArray:
        """The smallest form that `unpack` can undo exactly."""
        if isinstance(self.space, Discrete):
            return np.asarray(encoded.argmax(axis=1) + self.space.start)
        return np.rint(encoded * 255).astype(np.uint8) if self.scales_bytes else encoded

    def unpack(self, packed: HostArray) -> HostArray:
        if packed.dtype == np.float32:
            return packed.reshape(len(packed), *self.slot.shape)
        return np.asarray(self.encode(numpy_engine.ENGINE, packed))


class ObservationEncoder:
    """Lays an observation's fields side by side, followed by a mask over so many `choices`.

    An image keeps its shape, unless `network` is "mlp". Fields named in `ignore` are left out.
    """

    def __init__(
        self,
        space: Space[Any],
        *,
        network: str = "mlp",
        ignore: Collection[str] = (),
        choices: int = 0,
    ) -> None:
        self.space, self._network = space, network
        self.fields: list[Field] = []
        names = [_name(path) for path in _paths(space) if path]
        if unknown := [name for name in ignore if name not in names]:
            hint = suggestion(unknown[0], names) if names else f"its space is {space}"
            raise ConfigError(
                f"ignore_observations: the observation has no field {unknown[0]!r}; {hint}"
            )
        slots = self._laid_out(space, (), ignore)
        if not self.fields:
            raise EnvError(f"no field of the observation is left to learn from, in {space}")
        self.layout = Layout(slots, self.fields[-1].slot.stop, choices)
        self.encoded_shape = self.layout.shape
        self.has_mask = isinstance(space, Dict) and MASK in space.spaces
        """Whether the observation brings an action mask."""

    def __call__(self, observations: object, copies: int | None = None) -> HostArray:
        """A batch as an environment gives it, checked, to fresh rows without their mask."""
        return self.of_columns(
            [x.checked(self.column(observations, x.path), copies) for x in self.fields]
        )

    def of_columns(self, columns: Sequence[HostArray]) -> HostArray:
        """From a batch of each field."""
        parts = []
        for field, values in zip(self.fields, columns, strict=True):
            parts.append(encoded := field.encode(numpy_engine.ENGINE, values))
            if field.choices and np.count_nonzero(encoded) < values.size:
                where = f", for {field.name}" if field.path else ""
                raise EnvError(f"observations {values} are not all in {field.space}{where}")
        return self.joined(numpy_engine.ENGINE, parts)  # type: ignore[no-any-return]

    def native(self, engine: BaseEngine, observations: object) -> Array:
        """The same for `engine`'s own arrays, whose values are not read."""
        parts = []
        for field in self.fields:
            values = self.column(observations, field.path)
            field.checked(np.empty((0, *values.shape[1:])), None)
            parts.append(field.encode(engine, values))
        return self.joined(engine, parts)

    def joined(self, engine: BaseEngine, parts: Sequence[Array]) -> Array:
        if self.layout.is_plain:
            return parts[0]
        widths = (field.slot.stop - field.slot.start for field in self.fields)
        flat = [engine.xp.reshape(x, (-1, n)) for x, n in zip(parts, widths, strict=True)]
        return flat[0] if len(flat) == 1 else engine.xp.concat(flat, axis=1)

    def column(self, observations: object, path: Path) -> Any:
        try:
            if isinstance(observations, PerCopy):
                return [branch_at(each, path) for each in observations]
            return branch_at(observations, path)
        except (KeyError, IndexError, TypeError):
            raise EnvError(
                f"the observation lacks {_name(path)!r}, which its space has: {self.space}"
            ) from None

    def _laid_out(self, space: Space[Any], path: Path, ignore: Collection[str]) -> object:
        if isinstance(space, (Dict, Tuple)):
            kept = {
                key: self._laid_out(inner, (*path, key), ignore)
                for key, inner in _branches(space).items()
                if _name((*path, key)) not in ignore
            }
            # A dict keeps the places of a tuple that has lost one.
            whole = isinstance(space, Tuple) and len(kept) == len(space)
            return tuple(kept.values()) if whole else kept
        if not isinstance(space, (Box, Discrete, MultiDiscrete, MultiBinary)):
            raise _unsupported(space, path)
        shape = tuple(space.shape or ())
        # A lone image of other than three axes has always been flat, unless convolved by name.
        shaped = len(shape) == 3 or bool(path) or self._network == "cnn"
        if not (shaped and is_image(space, self._network)):
            shape = (sum(map(len, choices_of(space))) or math.prod(shape),)
        slot = Slot(self.fields[-1].slot.stop if self.fields else 0, shape)
        self.fields.append(Field(path, space, slot))
        return slot


def is_image(space: Space[Any], network: str = "auto") -> bool:
    """Two axes may as well be a stack of vectors, so those must hold what pixels do."""
    if network == "mlp" or not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
        return False
    if len(space.shape) > 2:
        first, middle, last = space.shape[-3:]
        return min(middle, max(first, last)) >= SMALLEST_SIDE
    if network == "cnn" or space.dtype in (np.uint8, np.bool_):
        return min(space.shape) >= SMALLEST_SIDE
    of_pixels = not space.low.any() and space.high.max() in (1, 255)
    return of_pixels and min(space.shape) >= _SMALLEST_FLOAT_IMAGE


def choices_of(space: Space[Any]) -> list[range]:
    """The values of each part of a Discrete or a MultiDiscrete."""
    if not isinstance(space, (Discrete, MultiDiscrete)):
        return []
    sizes = space.n if isinstance(space, Discrete) else space.nvec
    pairs = zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True)
    return [range(start, start + size) for start, size in pairs]


def _name(path: Path) -> str:
    return ".".join(map(str, path))


def _branches(space: Space[Any]) -> Mapping[Any, Space[Any]]:
    if isinstance(space, Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, Dict) else {}


def _paths(space: Space[Any], path: Path = ()) -> Iterator[Path]:
    yield path
    for key, inner in _branches(space).items():
        yield from _paths(inner, (*path, key))


def _unsupported(space: Space[Any], path: Path) -> EnvError:
    kinds = "Box, Discrete, MultiDiscrete and MultiBinary, and Dicts and Tuples of them"
    kind = type(space).__name__
    if path:
        return EnvError(
            f"the observation's field {_name(path)!r} is a {kind}, and rlnn encodes only {kinds}; "
            f"leave it out with ignore_observations={_name(path)}"
        )
    return EnvError(
        f"the observation space is a {kind}, and rlnn encodes only {kinds}; write a "
        "gymnasium.ObservationWrapper that gives one of those, and name it in wrappers="
    )
