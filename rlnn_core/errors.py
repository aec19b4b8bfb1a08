"""Every error that rlnn raises: an `RlnnError`, and also the built-in a caller would expect."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

_OUT_OF_MEMORY = re.compile(
    r"(?i)out of memory|allocate memory|not enough memory|RESOURCE_EXHAUSTED|malloc\]"
)


class RlnnError(Exception):
    """The base of all of rlnn's errors."""


class ShapeError(RlnnError, ValueError):
    """An array has the wrong rank or shape."""


class ArgumentTypeError(RlnnError, TypeError):
    """An argument is of the wrong type, or an array of the wrong kind of dtype."""


class ArgumentValueError(RlnnError, ValueError):
    """A setting is out of range, or an array holds a value that it must not."""


class MixedBackendsError(RlnnError, TypeError):
    """Arrays of different frameworks met in one call."""


class TracingError(RlnnError, RuntimeError):
    """Something that needs real values was called inside a compiled or vectorised function."""


class BackendError(RlnnError, ValueError):
    """A backend or device is unknown, cannot be loaded, or cannot do what was asked."""


class MissingExtraError(RlnnError, ImportError):
    """An optional dependency is not installed."""


class ConfigError(RlnnError, ValueError):
    """A setting, override or settings file is wrong."""


class EnvError(RlnnError, ValueError):
    """An environment is unknown or unsupported."""


class DataError(RlnnError, ValueError):
    """A data file cannot be read, or a row of it is wrong."""


class ModelError(RlnnError, ValueError):
    """A language model cannot be found or loaded, or does not do what its protocol says."""


class RewardError(RlnnError, ValueError):
    """A reward function raised, or returned something other than a score for each sample."""


class GraphError(RlnnError, ValueError):
    """A dataflow graph, or what one of its calls was given or returned, is wrong."""


class WorkerError(RlnnError, RuntimeError):
    """A worker process died, or could not be started."""


class SamplerError(RlnnError, RuntimeError):
    """A sampling server does not answer, refuses a request, or does not serve the weights."""


class RunFolderError(RlnnError, OSError):
    """A run folder is in use or cannot be read, or a file cannot be written."""


class CheckpointError(RlnnError, ValueError):
    """A checkpoint is missing, damaged, too new, or made for something else."""


class DivergedError(RlnnError, ArithmeticError):
    """Training met a non-finite number."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise `MissingExtraError` unless all of `modules` are installed. Imports none of them."""
    for module in modules:
        if not is_installed(module):
            raise MissingExtraError(
                f"{module} is not installed; it comes with the extra rlnn[{extra}]: "
                f"run pip install '.[{extra}]' in the rlnn checkout",
                name=module,
            )


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `name`: the nearest known one, or else all of them."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"


def is_out_of_memory(error: BaseException) -> bool:
    """Each framework reports it as a `RuntimeError` in its own words."""
    said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or bool(said)
