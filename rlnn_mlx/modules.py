"""What mlx.nn leaves to its caller: copying a module, and keeping its weights safe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import mlx.core as mx
from mlx.nn.layers.base import Module

from rlnn_core.errors import ArgumentValueError

M = TypeVar("M", bound=Module)


def cloned(module: M) -> M:
    """New layers around the same arrays. `deepcopy` would fail on a function such as `nn.relu`."""
    twins: dict[int, Module] = {}

    def twin(node: Any) -> Any:
        if isinstance(node, Module):
            if id(node) not in twins:
                twins[id(node)] = new = dict.__new__(type(node))
                vars(new).update(twin(vars(node)))
                dict.update(new, twin(dict(node)))
            return twins[id(node)]
        if type(node) is dict:
            return {key: twin(branch) for key, branch in node.items()}
        if type(node) in (list, tuple, set):
            return type(node)(map(twin, node))
        return mx.array(node) if isinstance(node, mx.array) else node

    copy: M = twin(module)
    return copy


def prepare(module: Module, name: str) -> None:
    """To MLX every array is a parameter, and one that is held in two places is two."""
    places: dict[int, str] = {}
    for path, layer in {
        id(layer): (path, layer) for path, layer in module.named_modules()
    }.values():
        for key, array in layer.items():
            if not isinstance(array, mx.array):
                continue
            place = f"{path}.{key}".lstrip(".")
            if not mx.issubdtype(array.dtype, mx.floating):
                layer.freeze(recurse=False, keys=key)
            elif (
                Module.trainable_parameter_filter(layer, key, array)
                and places.setdefault(id(array), place) != place
            ):
                raise ArgumentValueError(
                    f"{name} holds one array as {places[id(array)]} and {place}, which MLX "
                    "would train apart; share the layer and not its weight"
                )
    mx.eval(module.state)


@contextmanager
def restored_on_error(state: Sequence[object]) -> Iterator[None]:
    """An error while tracing would leave the weights as placeholders that hold no values."""
    pending: list[Any] = [state]
    before = []
    while pending:
        container = pending.pop()
        content = (
            dict.copy(container) if isinstance(container, dict) else dict(enumerate(container))
        )
        before.append((container, content))
        pending += [x for x in content.values() if isinstance(x, (dict, list))]
    try:
        yield
    except BaseException:
        for container, content in before:
            for key, value in content.items():
                container[key] = value
        raise
