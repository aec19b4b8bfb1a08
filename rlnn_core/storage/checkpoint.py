"""A checkpoint: a folder with `checkpoint.json` and the safetensors files that it names.

The arrays go to new files, and replacing the JSON is the one step that commits them. A save that
is cut off at any point, on any rank, therefore leaves the checkpoint that was there.

Format 1 has one file. Format 2 has several, and an array may lie in pieces among them: `shapes`
gives its whole shape, and a file's `starts` the index at which its piece begins. A state that fits
one file is written as format 1.
"""

import json
import secrets
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import CheckpointError, RlnnError, RunFolderError
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.storage.files import Location, crc32_of, read_versioned, replace_json, writing
from rlnn_core.storage.pieces import Deferred, Stored
from rlnn_core.storage.state import State
from rlnn_core.storage.tensors import OnDisk, content_of, find_tensors, write_tensors

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
FILE_BYTES = 2**27
"""A file is closed once it holds so much, which bounds what a save copies at a time."""
_FORMAT = "rlnn-checkpoint"
_OWN_FILES = (
    *("arrays-????????.safetensors", "arrays-????????-*-*.safetensors"),
    *(".arrays-????????*.safetensors.partial", ".tmp??????"),
)


class _ArraysFile(TypedDict):
    file: str
    bytes: int
    crc32: int
    starts: NotRequired[dict[str, list[int]]]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    about: dict[str, Any]
    """What made it: the algorithm, its settings, and the notes of whoever saved it."""
    _values: State
    _files: list[_ArraysFile]
    _shapes: dict[str, list[int]]

    def state(self, *, without: str = "\0", unread: Container[str] = ()) -> State:
        """Everything stored, but for the names that start with `without`.

        The arrays named in `unread` come as `Stored`.
        """
        pieces: dict[str, list[tuple[list[int], OnDisk]]] = defaultdict(list)
        for path, file in zip(self.require_whole(), self._files, strict=True):
            for name, x in find_tensors(path).items():
                pieces[name].append((file.get("starts", {}).get(name, [0] * len(x.shape)), x))
        state = {name: x for name, x in self._values.items() if not name.startswith(without)}
        contents = cache(content_of)
        for name, own in pieces.items():
            if not name.startswith(without):
                stored = Stored(tuple(self._shapes.get(name, own[0][1].shape)), own)
                state[name] = stored if name in unread else stored.whole(contents)
        return state

    def require_whole(self) -> list[Path]:
        """The files of arrays, if they are the ones that were saved."""
        paths = [self.folder / file["file"] for file in self._files]
        for path, file in zip(paths, self._files, strict=True):
            try:
                size = path.stat().st_size
                whole = size == file["bytes"] and crc32_of(path) == file["crc32"]
            except OSError as error:
                raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
            if not whole:
                fault = "cut short" if size < file["bytes"] else "damaged"
                raise CheckpointError(f"{path} is {fault}: it is not the file that was saved")
        return paths


def write_checkpoint(
    location: Location, about: Mapping[str, object], state: State, ranks: Ranks = ALONE
) -> None:
    """Each of the `ranks` writes its regions of the `Deferred` arrays, and rank 0 all the rest."""
    folder, stem = Path(location), f"arrays-{ranks.first(lambda: secrets.token_hex(4))}"

    def write_own() -> list[_ArraysFile]:
        files: list[_ArraysFile] = []
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for arrays, starts in _by_file(state, ranks.rank == 0):
                suffix = f"-{ranks.rank}-{len(files)}" if ranks.rank or files else ""
                write_tensors(path := folder / f"{stem}{suffix}.safetensors", arrays)
                size, crc = path.stat().st_size, crc32_of(path)
                files.append({"file": path.name, "bytes": size, "crc32": crc, "starts": starts})
                arrays.clear()
        return files

    try:
        files = [file for own in ranks.each(write_own) for file in own]
        ranks.first(lambda: _commit(folder, about, state, files))
    except (RlnnError, TypeError):
        # A rank that lost the others cannot know whether rank 0 has committed these files.
        with suppress(OSError):
            if not (folder / MANIFEST).exists() or stem not in (folder / MANIFEST).read_text():
                for path in folder.glob(f"{stem}*") if ranks.rank == 0 else ():
                    path.unlink()
        raise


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
    arrays = document["arrays"]
    files, shapes = (arrays["files"], arrays["shapes"]) if "files" in arrays else ([arrays], {})
    return Checkpoint(folder, document["about"], document["values"], files, shapes)


def _by_file(
    state: State, is_first: bool
) -> Iterator[tuple[dict[str, HostArray], dict[str, list[int]]]]:
    """Each file's arrays, and where those start that are pieces."""
    arrays = {k: x for k, x in state.items() if isinstance(x, np.ndarray) and is_first}
    starts: dict[str, list[int]] = {}
    held = 0
    deferred = {name: x for name, x in state.items() if isinstance(x, Deferred)}
    # A process with several devices has several pieces of an array, each for another file.
    for turn in range(max((len(x.regions) for x in deferred.values()), default=0)):
        for name, x in deferred.items():
            if turn >= len(x.regions):
                continue
            if held >= FILE_BYTES or name in arrays:
                yield arrays, starts
                arrays, starts, held = {}, {}, 0
            arrays[name] = x.read(x.regions[turn])
            held += arrays[name].nbytes
            if arrays[name].shape != x.shape:
                starts[name] = [part.start or 0 for part in x.regions[turn]]
    if arrays or is_first:
        yield arrays, starts


def _commit(
    folder: Path, about: Mapping[str, object], state: State, files: list[_ArraysFile]
) -> None:
    paths = [folder / file["file"] for file in files]
    if unseen := [path for path in paths if not path.exists()]:
        raise RunFolderError(
            f"rank 0 cannot see {unseen[0]}, which another rank wrote; with shard=true, every "
            "rank must write to one shared folder"
        )
    shapes = {name: list(state[name].shape) for file in files for name in file["starts"]}
    arrays: Mapping[str, object] = {"files": files, "shapes": shapes}
    if is_one := len(files) == 1:
        arrays = {key: x for key, x in files[0].items() if key != "starts"}
    values = {name: x for name, x in state.items() if not isinstance(x, np.ndarray | Deferred)}
    header = {"format": _FORMAT, "format_version": 1 if is_one else FORMAT_VERSION}
    sealed = {"about": json.loads(json.dumps(about)), "arrays": arrays, "values": values}
    replace_json(folder / MANIFEST, {**header, **sealed, "crc32": _seal(sealed)})
    for stale in {found for pattern in _OWN_FILES for found in folder.glob(pattern)} - {*paths}:
        with suppress(OSError):
            stale.unlink()


def _seal(content: Mapping[str, object]) -> int:
    """Of the values and not of the bytes, so that other line endings or indents do no harm."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
