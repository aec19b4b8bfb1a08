"""The names under which a replica's trained arrays are stored, the same on every backend."""

from collections.abc import Mapping, Sequence

from rlnn_core.arrays import HostArray
from rlnn_core.runtime.contract import Module
from rlnn_core.storage.state import nested, part_of

_HEAD = "value_head"


def to_stored(
    modules: Sequence[Module], arrays: Sequence[Mapping[str, HostArray]]
) -> dict[str, HostArray]:
    """From the arrays of the model and of any value head."""
    stored = dict(getattr(modules[0], "to_stored", dict)(arrays[0]))
    return stored | nested({_HEAD: arrays[1] if arrays[1:] else {}})


def from_stored(
    modules: Sequence[Module], stored: Mapping[str, HostArray]
) -> list[dict[str, HostArray]]:
    own = {name: x for name, x in stored.items() if not name.startswith(f"{_HEAD}.")}
    model = dict(getattr(modules[0], "from_stored", dict)(own))
    return [model, *(part_of(stored, _HEAD) for _ in modules[1:])]
