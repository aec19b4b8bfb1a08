"""The observations of a replay buffer, each field in its smallest exact form."""

from collections.abc import Iterator

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.observations import Field, ObservationEncoder, is_image
from rlnn_core.control.experience.frames import Frames
from rlnn_core.engine import numpy_engine
from rlnn_core.storage.state import State

SIDES = ("observations", "next_observations")
_MASK = ".mask"


class ObservationStore:
    """Its columns are named for their side, and for their field's place if there are several."""

    def __init__(self, encode: ObservationEncoder, capacity: int) -> None:
        self._encode, self._capacity = encode, capacity
        several = len(encode.fields) > 1
        self._fields = {f".{at}" * several: field for at, field in enumerate(encode.fields)}
        blank = self.packed(np.zeros((1, *encode.encoded_shape), np.float32))
        self._frames = {
            key: Frames(field.shape, blank[key].dtype, capacity)
            for key, field in self._fields.items()
            if is_image(field.space)
        }
        self._one_slot = {key: x[0] for key, x in blank.items()} | {
            key: np.zeros(frames.per_image, np.int32) for key, frames in self._frames.items()
        }
        self.bytes_each_step = len(SIDES) * sum(x.nbytes for x in self._one_slot.values()) + sum(
            frames.bytes_each_step for frames in self._frames.values()
        )

    def allocate(self) -> None:
        self._columns = {
            side + key: np.zeros((self._capacity, *x.shape), x.dtype)
            for side in SIDES
            for key, x in self._one_slot.items()
        }

    def packed(self, encoded: HostArray) -> dict[str, HostArray]:
        layout = self._encode.layout
        if layout.is_plain:
            return {"": self._fields[""].pack(encoded)}
        parts = {key: x.pack(x.slot.read(np, encoded)) for key, x in self._fields.items()}  # type: ignore[arg-type]
        return parts | ({_MASK: layout.action_mask(encoded)} if layout.choices else {})

    def put(self, slot: int, copy: int, sides: list[dict[str, HostArray]], *, over: bool) -> None:
        """Row `copy` of both `sides`, which may go `over` an older transition."""
        for side, packed in zip(SIDES, sides, strict=True):
            for key, values in packed.items():
                column, value = self._columns[side + key], values[copy]
                if frames := self._frames.get(key):
                    frames.release(column[slot].tolist() if over else [])
                    value = frames.add(copy, value)
                column[slot] = value

    def get(self, side: str, slots: HostArray) -> HostArray:
        encoded = self._encode.joined(numpy_engine.ENGINE, list(self._unpacked(side, slots)))
        if not self._encode.layout.choices:
            return np.asarray(encoded)
        return np.concatenate([encoded, self._columns[side + _MASK][slots]], 1, dtype=np.float32)

    def state(self, filled: int) -> State:
        frames = {f"frames{key}": x.state()["frames"] for key, x in self._frames.items()}
        return {name: column[:filled] for name, column in self._columns.items()} | frames

    def restore(self, state: State, filled: int) -> None:
        for name, column in self._columns.items():
            column[:filled] = state[name]
        for key, frames in self._frames.items():
            held = np.concatenate([state[side + key] for side in SIDES])
            frames.restore(state[f"frames{key}"], held)

    def migrated(self, state: State, copies: int) -> State:
        """Release 0.1.0 held both of a transition's images whole. Slots go round the `copies`."""
        frames, field = self._frames.get(""), self._fields.get("")
        whole = [state.get(side) for side in SIDES]
        if frames is None or field is None or "frames" in state or not _holds(whole, field):
            return state
        fresh = Frames(field.shape, whole[0].dtype, len(whole[0]))  # type: ignore[union-attr, arg-type]
        ids = [
            [fresh.add(slot % copies, image) for image in pair]
            for slot, pair in enumerate(zip(*whole, strict=True))
        ]
        table = np.array(ids, np.int32).reshape(-1, len(SIDES), fresh.per_image)
        return {**state, **fresh.state(), **{side: table[:, at] for at, side in enumerate(SIDES)}}

    def _unpacked(self, side: str, slots: HostArray) -> Iterator[HostArray]:
        for key, field in self._fields.items():
            packed = self._columns[side + key][slots]
            yield field.unpack(self._frames[key].images(packed) if key in self._frames else packed)


def _holds(columns: list[HostArray | None], field: Field) -> bool:
    return all(x is not None and x.shape[1:] == field.slot.shape for x in columns)
