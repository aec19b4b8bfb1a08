"""Replacing a file so that a reader sees the old one or the new one, never a part."""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from rlnn_core.errors import RlnnError, RunFolderError

Location: TypeAlias = str | PathLike[str]


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a scratch file, and give it the name `path` once it is on the disk."""
    partial = path.parent / f".{path.name}.partial"
    with writing(path):
        try:
            write(partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def as_json(document: Mapping[str, object]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def replace_json(path: Path, document: Mapping[str, object]) -> None:
    replace_file(path, lambda partial: partial.write_bytes(as_json(document)))


def read_versioned(path: Path, newest: int, error: type[RlnnError]) -> dict[str, Any]:
    """A JSON document of rlnn's, whose `format_version` is at most `newest`."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is cut short, or is not JSON: {cause}") from cause
    if not isinstance(document, dict):
        raise error(f"{path} was not written by rlnn: it is not a JSON object")
    require_version(path, document.get("format_version"), newest, error)
    return document


def require_version(path: Path, version: object, newest: int, error: type[RlnnError]) -> None:
    if type(version) is not int or version < 1:
        raise error(f"{path} was not written by rlnn: it has no valid format_version")
    if version > newest:
        raise error(
            f"{path} has format version {version}, and this rlnn reads up to {newest}; upgrade rlnn"
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except RlnnError:
        raise
    except OSError as error:
        raise RunFolderError(f"cannot write {path}: {error.strerror or error}") from error


def crc32_of(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return total


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, where the system allows it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
