"""A model's weights in files that transformers and mlx-lm read as one, found or written lazily."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlnn_core.arrays import Array
from rlnn_core.errors import ModelError, RlnnError, RunFolderError
from rlnn_core.storage.files import writing
from rlnn_core.storage.tensors import OnDisk, on_disk

FILE_BYTES = 10**9


def weights_on_disk(folder: Path) -> dict[str, OnDisk]:
    files = sorted(folder.glob("model*.safetensors"))
    return {name: x for file in files for name, x in on_disk(file, ModelError)[1].items()}


def write_weights(
    folder: Path,
    weights: Iterable[tuple[str, Array]],
    save: Callable[[dict[str, Array], Path], object],
) -> None:
    """Holds one file's arrays at a time. `save` is the framework's writer of safetensors."""
    files: list[list[str]] = []
    held: dict[str, Array] = {}
    size = total = 0

    def close_file() -> None:
        save(held, folder / f"{len(files)}.safetensors")
        files.append(list(held))
        held.clear()

    remaining = iter(weights)
    try:
        for name, array in remaining:
            if held and size + array.nbytes > FILE_BYTES:
                close_file()
                size = 0
            held[name], size, total = array, size + array.nbytes, total + array.nbytes
        close_file()
    except Exception:
        deque(remaining, 0)  # Other ranks may be waiting to give their part of each.
        raise
    places: dict[str, str] = {}
    for index, names in enumerate(files):
        file = f"model-{index + 1:05}-of-{len(files):05}" if len(files) > 1 else "model"
        (folder / f"{index}.safetensors").rename(folder / f"{file}.safetensors")
        places |= dict.fromkeys(names, f"{file}.safetensors")
    if len(files) > 1:
        contents = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2))


@contextmanager
def writing_weights(folder: Path) -> Iterator[None]:
    with writing(folder):
        try:
            yield
        except (RlnnError, OSError):
            raise
        except Exception as error:  # Each library reports a full disk with a type of its own.
            raise RunFolderError(f"cannot write {folder}: {error}") from error
