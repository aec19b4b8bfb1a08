"""Opening a data file, gzipped or not, and choosing its reader."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from rlnn_core.errors import DataError, suggestion
from rlnn_core.language.data import arrow_rows, csv_rows, json_rows
from rlnn_core.language.data.rows import MAX_FILE_BYTES, Block, Landmarks, blocks, require_size

_JSON = (".json", ".jsonl", ".ndjson")
_UNREAD = (".zip", ".bz2", ".xz", ".zst", ".tar", ".tgz", ".xls", ".xlsx", ".arrow", ".pkl")


@contextmanager
def opened(path: Path, landmarks: Landmarks) -> Iterator[tuple[Iterator[Block], bool]]:
    """The rows, read as they are asked for, and whether they come through Arrow."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        require_size(path, path.stat().st_size)
        if suffix in _UNREAD:
            raise DataError(f"{path}: unpack it, or save it as JSONL, JSON, CSV or Parquet")
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
                # Its own record of its size wraps at 4 GiB, and covers only its last member.
                require_size(path, file.seek(MAX_FILE_BYTES + 1))
                file.seek(0)
            start = file.read(4)
            file.seek(0)
            if start == b"PAR1":
                yield arrow_rows.of_parquet(file, path), True
                return
            text = stack.enter_context(io.TextIOWrapper(file, json.detect_encoding(start)))
            try:
                with closing(_of_text(text, path, suffix, landmarks)) as found:
                    yield blocks(found), False
            except UnicodeDecodeError as error:
                before = file.tell() - len(error.object) + error.start
                file.seek(0)
                line = file.read(before).count(b"\n") + 1
                raise DataError(
                    f"{path}, line {line}: this is not UTF-8; save the file as that"
                ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is cut short or damaged: {error}") from error
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}{_hint(path, error)}") from error


def _of_text(text: io.TextIOWrapper, path: Path, suffix: str, landmarks: Landmarks) -> Any:
    start = text.read(2**12).lstrip()
    text.seek(0)
    if start.startswith("version https://git-lfs"):
        raise DataError(f"{path} is only a Git LFS pointer; fetch the file with git lfs pull")
    if suffix in _JSON or start[:1] in ("{", "["):
        return json_rows.of_json(text, path, landmarks)
    if suffix == ".parquet":
        raise DataError(f"{path} is not a Parquet file")
    return csv_rows.of_csv(text, path, landmarks)


def _hint(path: Path, error: OSError) -> str:
    if not isinstance(error, FileNotFoundError):
        return ""
    nearest = suggestion(path.name, (each.name for each in path.parent.glob("*")))
    if nearest.endswith("?"):
        return f"; {nearest}"
    return "" if path.suffix or path.parent.name else "; a data set on the hub is named owner/name"
