"""Choosing a backend and a device when the user has not."""

from rlnn_core.engine import BaseEngine
from rlnn_core.engine.registry import installed_backends, load_backend
from rlnn_core.errors import BackendError, MissingExtraError, RlnnError
from rlnn_core.runtime.default import with_default_runtime


def choose(backend: str | None, device: str | None) -> tuple[BaseEngine, str]:
    """The first installed backend that has `device`; without one, the first with an accelerator."""
    if backend is not None:
        engine = load_backend(backend)
        return engine, engine.device_name(device)
    usable, refusals = [], []
    for name in installed_backends():
        try:
            engine = with_default_runtime(load_backend(name))
            if not engine.overrides("runtime"):
                continue
            best = engine.device_name(device)
        except RlnnError as error:
            refusals.append(str(error))
            continue
        if device is not None or not best.startswith("cpu"):
            return engine, best
        usable.append((engine, best))
    if usable:
        return usable[0]
    if refusals:
        raise BackendError(f"no backend can train here: {'; '.join(refusals)}")
    raise MissingExtraError(
        "no framework is installed; add the extra rlnn[torch], rlnn[jax] or rlnn[mlx]: "
        "run pip install '.[torch,train]' in the rlnn checkout"
    )
