"""Rows of a Parquet file or a `Dataset`, a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from rlnn_core.errors import DataError, require_extra
from rlnn_core.language.data.rows import (
    BLOCK_ROWS,
    MAX_ROW_CHARACTERS,
    Block,
    blocks,
    numbered,
    require_row_size,
    require_size,
)

_Mend: TypeAlias = Callable[[Any], Any]
_QUICK_TO_MEASURE = 2**27


def of_parquet(file: IO[bytes], path: Path) -> Iterator[Block]:
    require_extra("llm", "pyarrow")
    from pyarrow import ArrowException, parquet

    try:
        reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = (reader.metadata.row_group(i) for i in range(reader.num_row_groups))
        stated = sum(group.total_byte_size for group in groups)
        require_size(path, stated, reader.metadata.num_rows)
        batches = partial(reader.iter_batches, BLOCK_ROWS, use_threads=False)
        # The stated size counts a repeated value once, so a small file may unpack to any size.
        if stated < _QUICK_TO_MEASURE:
            for size in accumulate(batch.nbytes for batch in batches()):
                require_size(path, size)
        yield from _of_batches(batches(), str(path))
    except (ArrowException, OSError, json.JSONDecodeError) as error:
        raise DataError(f"{path} is cut short or damaged: {error}") from error


def of_dataset(dataset: Any, name: str) -> Iterator[Block]:
    if dataset.format["type"] == "custom":  # Its transform runs as it is read.
        return blocks(numbered(name, dataset))
    require_size(name, rows=len(dataset))
    shown = dataset.with_format(
        "arrow", dataset.format["columns"], dataset.format["output_all_columns"]
    )
    return _of_batches(shown.iter(BLOCK_ROWS), name)


def _of_batches(batches: Iterable[Any], name: str) -> Iterator[Block]:
    done = size = 0
    for batch in batches:
        held = batch.nbytes
        require_size(name, size := size + held)
        places = [f"{name}, row {n}" for n in range(done + 1, done + len(batch) + 1)]
        columns = [_values(column) for column in batch.columns]
        if held > MAX_ROW_CHARACTERS:
            for place, cells in zip(places, zip(*columns, strict=True), strict=True):
                require_row_size(place, len(str(cells)))
        yield Block(places, tuple(batch.schema.names), columns)
        done += len(batch)


def _values(column: Any) -> list[object]:
    mend = _mender(column.type)
    return list(column.to_pylist() if mend is None else map(mend, column.to_pylist()))


def _mender(kind: Any) -> _Mend | None:
    """What turns Arrow's values of this type into those that were written. None if they are."""
    mend = _mender_of_values(kind)
    return mend and (lambda value: None if value is None else mend(value))


def _mender_of_values(kind: Any) -> _Mend | None:
    from pyarrow import types

    if types.is_float32(kind) or types.is_float16(kind):
        # Widened as it stands, a float32 0.1 is 0.10000000149011612.
        narrow = np.float32 if types.is_float32(kind) else np.float16
        return lambda value: float(value if value.is_integer() else str(narrow(value)))
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_struct(kind):
        if not (fields := {x.name: mend for x in kind if (mend := _mender(x.type))}):
            return None
        return lambda value: value | {name: mend(value[name]) for name, mend in fields.items()}
    if hasattr(kind, "value_field") and (item := _mender(kind.value_type)):
        return lambda value: [item(x) for x in value]
    return None
