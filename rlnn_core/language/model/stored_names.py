"""A language model's trained arrays under the names that are stored, the same on every backend."""

from collections.abc import Mapping

from rlnn_core.arrays import HostArray
from rlnn_core.language.protocols import HasStoredNames
from rlnn_core.runtime.trainable import ByModule, Moments, Trainable
from rlnn_core.storage.state import nested, part_of

MODEL, VALUE_HEAD = "model", "value_head"
SCORE_HEAD = f"{VALUE_HEAD}.weight"
"""A reward model's."""


def weights(trainable: Trainable) -> dict[str, HostArray]:
    return _to_stored(trainable, trainable.weights(trained=True))


def set_weights(trainable: Trainable, stored: Mapping[str, HostArray]) -> None:
    trainable.set_weights(nested(_from_stored(trainable, stored)))


def moments(trainable: Trainable) -> dict[str, HostArray]:
    steps, arrays = trainable.moments()
    stored = {"steps": steps}
    for kind in "mv":
        of_kind = {
            module: {name[:-2]: x for name, x in own.items() if name.endswith(f".{kind}")}
            for module, own in arrays.items()
        }
        stored |= nested({kind: _to_stored(trainable, of_kind)})
    return stored


def set_moments(trainable: Trainable, stored: Mapping[str, HostArray]) -> None:
    arrays: ByModule = {module: {} for module in trainable.modules}
    for kind in "mv":
        for module, own in _from_stored(trainable, part_of(stored, kind)).items():
            arrays[module] |= {f"{name}.{kind}": x for name, x in own.items()}
    trainable.set_moments(Moments(stored["steps"], arrays))


def _to_stored(trainable: Trainable, arrays: ByModule) -> dict[str, HostArray]:
    model, own = trainable.modules[MODEL], arrays[MODEL]
    stored = dict(model.to_stored(own)) if isinstance(model, HasStoredNames) else own
    return stored | nested({VALUE_HEAD: arrays.get(VALUE_HEAD, {})})


def _from_stored(trainable: Trainable, stored: Mapping[str, HostArray]) -> ByModule:
    model = trainable.modules[MODEL]
    own = {name: x for name, x in stored.items() if not name.startswith(f"{VALUE_HEAD}.")}
    arrays = {
        MODEL: dict(model.from_stored(own)) if isinstance(model, HasStoredNames) else own,
        VALUE_HEAD: part_of(stored, VALUE_HEAD),
    }
    return {module: arrays[module] for module in trainable.modules}
