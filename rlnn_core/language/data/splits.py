"""Data sets with splits: a hub name, a folder, or a `DatasetDict`."""

import re
import sys
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from os.path import exists, expanduser, isdir, isfile
from pathlib import Path
from typing import Any, NamedTuple

from rlnn_core.errors import DataError, require_extra, suggestion
from rlnn_core.language.data.rows import require_size

TRAINING = ("train",)
EVALUATION = ("validation", "valid", "val", "dev", "eval", "test")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")


class Split(NamedTuple):
    rows: Any
    """A file, a `Dataset`, or any other rows."""
    name: str
    evaluation: "Split | None" = None
    """The data set's own split for evaluation, if the user named no split."""


def is_dataset(rows: object) -> bool:
    return "datasets" in sys.modules and isinstance(rows, sys.modules["datasets"].Dataset)


def chosen_split(source: object, name: str, usual: Sequence[str] = TRAINING) -> Split:
    """The split that `source` names, or else the first of `usual`, or else its only one."""
    split = ""
    if isinstance(source, str | PathLike) and (parts := _data_set_name(source)):
        name = ":".join(parts).rstrip(":")
        source, name, split = _loaded(name, usual, *parts)
    if not isinstance(source, Mapping):
        if split:
            raise DataError(f"{name} has no splits; leave out :{split}")
        return Split(source, name)
    splits = {str(key): Split(rows, f"{name}, split {key}") for key, rows in source.items()}
    chosen = _pick(list(splits), name, split, usual)
    spare = next((splits[x] for x in EVALUATION if x in splits and x != chosen), None)
    return splits[chosen]._replace(evaluation=None if split else spare)


def _pick(splits: Sequence[str], name: str, split: str, usual: Sequence[str]) -> str:
    if split and split not in splits:
        raise DataError(f"{name} has no split {split!r}; {suggestion(split, splits)}")
    if chosen := split or next((x for x in usual if x in splits), ""):
        return chosen
    if len(splits) != 1:
        raise DataError(
            f"{name} has no split called {' or '.join(usual)}, "
            f"but has {', '.join(splits) or 'none'}; pass one split, or write owner/name::split"
        )
    return splits[0]


def _data_set_name(source: str | PathLike[str]) -> list[str] | None:
    """A folder or a hub name, and what follows its colons. None for a file, even a missing one."""
    if exists(whole := expanduser(fspath(source))):
        return [whole] if isdir(whole) else None
    path, *rest = whole.split(":")
    if len(rest) > 2 or not isinstance(source, str):
        return None
    if isdir(path):
        return [path, *rest]
    is_file = not rest and (_FILE_SUFFIX.search(path) or isdir(Path(path).parent))
    return [path, *rest] if _HUB_NAME.fullmatch(path) and not is_file and not isfile(path) else None


def _loaded(name: str, usual: Sequence[str], path: str, *rest: str) -> tuple[object, str, str]:
    """The data set, what to call it, and the split that is asked for."""
    require_extra("llm", "datasets")
    import datasets

    config, split = (*rest, "", "")[:2]
    is_local = isdir(path)
    # `datasets` takes a relative folder called csv or json for the name of a format.
    location = str(Path(path).absolute()) if is_local else path
    try:
        if any(Path(path, x).is_file() for x in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(location), path, split or config
        if config and len(rest) == 1 and config not in datasets.get_dataset_config_names(location):
            config, split = "", config
        name = f"{path}:{config}" if config else path
        builder = datasets.load_dataset_builder(location, config or None)
        if stated := builder.info.splits:  # A wrong name or size is then found before the download.
            require_size(name, stated[_pick(list(stated), name, split, usual)].num_bytes or 0)
        builder.download_and_prepare()
        return builder.as_dataset(), name, split
    except DataError:
        raise
    except Exception as error:
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" else None
        reason = str(cause or error).partition("\nExample of usage")[0]
        if "Config name is missing" in reason:
            reason += f"; name one as in {path}:config"
        what = "a folder" if is_local else "not a file, so it is taken as a data set on the hub"
        given = ":".join((path, *rest))
        raise DataError(f"{given} is {what}, and cannot be loaded: {reason}") from error
