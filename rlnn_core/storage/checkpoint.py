"""A checkpoint: a folder with `checkpoint.json` and the safetensors file that it names.

The arrays go to a new file, and replacing the JSON is the one step that commits them. A save that
is cut off at any point therefore leaves the checkpoint that was there.
"""

import json
import secrets
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from rlnn_core.errors import CheckpointError
from rlnn_core.storage.files import Location, crc32_of, read_versioned, replace_json, writing
from rlnn_core.storage.state import State
from rlnn_core.storage.tensors import read_tensors, write_tensors

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_FORMAT = "rlnn-checkpoint"
_OWN_FILES = ("arrays-????????.safetensors", ".arrays-????????.safetensors.partial", ".tmp??????")


class _ArraysFile(TypedDict):
    file: str
    bytes: int
    crc32: int


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    about: dict[str, Any]
    """What made it: the algorithm, its settings, and the notes of whoever saved it."""
    _values: State
    _arrays: _ArraysFile

    def state(self, *, without: str = "\0") -> State:
        """Everything stored, but for the names that start with `without`."""
        path = self.require_whole()
        values = {name: x for name, x in self._values.items() if not name.startswith(without)}
        return {**values, **read_tensors(path, lambda name: not name.startswith(without))}

    def require_whole(self) -> Path:
        """The file of arrays, if it is the one that was saved."""
        path = self.folder / self._arrays["file"]
        try:
            size = path.stat().st_size
            whole = size == self._arrays["bytes"] and crc32_of(path) == self._arrays["crc32"]
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        if not whole:
            fault = "cut short" if size < self._arrays["bytes"] else "damaged"
            raise CheckpointError(f"{path} is {fault}: it is not the file that was saved")
        return path


def write_checkpoint(location: Location, about: Mapping[str, object], state: State) -> None:
    folder = Path(location)
    arrays = {name: x for name, x in state.items() if isinstance(x, np.ndarray)}
    values = {name: x for name, x in state.items() if name not in arrays}
    path = folder / f"arrays-{secrets.token_hex(4)}.safetensors"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(path, arrays)
        described = {"file": path.name, "bytes": path.stat().st_size, "crc32": crc32_of(path)}
    header = {"format": _FORMAT, "format_version": FORMAT_VERSION}
    sealed = {"about": json.loads(json.dumps(about)), "arrays": described, "values": values}
    try:
        replace_json(folder / MANIFEST, {**header, **sealed, "crc32": _seal(sealed)})
    except (OSError, TypeError):
        path.unlink()
        raise
    for stale in (found for pattern in _OWN_FILES for found in folder.glob(pattern)):
        if stale != path:
            with suppress(OSError):
                stale.unlink()


def open_checkpoint(location: Location) -> Checkpoint:
    folder = Path(location)
    path = folder / MANIFEST
    if not path.is_file():
        raise CheckpointError(f"{folder} is not an rlnn checkpoint: it has no {MANIFEST}")
    document = read_versioned(path, FORMAT_VERSION, CheckpointError)
    if document.get("format") != _FORMAT:
        raise CheckpointError(f"{path} is not an rlnn checkpoint")
    sealed = {key: document.get(key) for key in ("about", "arrays", "values")}
    if document.get("crc32") != _seal(sealed):
        raise CheckpointError(f"{path} is damaged: it is not the file that was saved")
    return Checkpoint(folder, document["about"], document["values"], document["arrays"])


def _seal(content: Mapping[str, object]) -> int:
    """Of the values and not of the bytes, so that other line endings or indents do no harm."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
