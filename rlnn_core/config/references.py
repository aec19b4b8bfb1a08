"""Finding a user's function from its name in a setting."""

import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlnn_core.errors import ConfigError


def find_function(setting: str, reference: str) -> Callable[..., Any]:
    """From `module:function`, looking in the working folder too, or from `file.py:function`."""
    source, colon, name = reference.rpartition(":")
    if not (source and colon and name):
        raise ConfigError(f"{setting} must name a function as module:function, got {reference!r}")
    is_file = source.endswith(".py")
    if is_file or not is_importable(source):
        look_in_working_folder()
    try:
        found = runpy.run_path(source)[name] if is_file else pkgutil.resolve_name(reference)
    except Exception as error:
        raise ConfigError(f"{setting}: cannot load {reference!r}: {error!r}") from error
    if not callable(found):
        raise ConfigError(f"{setting}: {reference!r} is a {type(found).__name__}, not a function")
    return found  # type: ignore[no-any-return]


def look_in_working_folder() -> None:
    """A console script, unlike `python -m`, leaves it off the module path."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def is_importable(module: str) -> bool:
    """Whether its top package is found as things stand. Nothing is imported."""
    top = module.partition(".")[0]
    return top in sys.modules or (top.isidentifier() and find_spec(top) is not None)


def anchored(name: str | None) -> str | None:
    """Absolute if it names a path, so that a run resumes from any working folder."""
    if name and (path := Path(name).expanduser()).exists():
        return str(path.absolute())
    folder, colon, split = (name or "").partition(":")
    return f"{anchored(folder)}:{split}" if folder and colon else name


def anchored_function(reference: str) -> str:
    source, _, name = reference.rpartition(":")
    return f"{anchored(source)}:{name}" if source.endswith(".py") else reference
