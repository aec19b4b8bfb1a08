"""Arrays come back from a safetensors file as views of it, and a damaged file is named."""

import json
import tracemalloc

import numpy as np
import pytest

from rlnn_core.errors import CheckpointError, ModelError
from rlnn_core.language.model.origin import Origin
from rlnn_core.storage.tensors import read_tensors, write_tensors


def write_raw(path, content, **entries):
    header = {
        name: dict(zip(("dtype", "shape", "data_offsets"), entry, strict=True))
        for name, entry in entries.items()
    }
    text = json.dumps({**header, "__metadata__": {"format_version": "1"}}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)
    return path


def test_every_dtype_and_shape_comes_back(tmp_path):
    arrays = {
        f"{dtype}{shape}": np.random.default_rng(0).uniform(0, 99, shape).astype(dtype)
        for dtype in ("?", "u1", "i2", "f2", "i4", "f4", "u8", "f8")
        for shape in ((), (0, 2), (3,), (2, 5))
    }
    write_tensors(tmp_path / "x", arrays)
    read = read_tensors(tmp_path / "x")
    assert read.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(read[name], array, strict=True)


def test_reading_copies_nothing(tmp_path):
    write_tensors(tmp_path / "x", {"buffer": np.ones(2**22, np.uint8)})
    tracemalloc.start()
    read = read_tensors(tmp_path / "x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read["buffer"].all()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("content", "second"),
    [(b"123", [2, 4]), (b"12345", [2, 4]), (b"12345", [3, 5]), (b"123", [1, 3])],
    ids=["cut short", "bytes after the end", "a gap", "an overlap"],
)
def test_arrays_that_do_not_fill_the_file_are_refused(tmp_path, content, second):
    path = write_raw(tmp_path / "x", content, a=("U8", [2], [0, 2]), b=("U8", [2], second))
    with pytest.raises(CheckpointError, match="cut short, or is not safetensors"):
        read_tensors(path)


def test_a_dtype_that_numpy_lacks_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"a in .* is of type F8_E4M3"):
        read_tensors(write_raw(tmp_path / "x", b"1", a=("F8_E4M3", [1], [0, 1])))


def test_a_reward_models_head_may_be_bfloat16(tmp_path):
    entries = {"score.weight": ("BF16", [1, 2], [1, 5]), "z": ("U8", [1], [0, 1])}
    write_raw(tmp_path / "model.safetensors", b"\x07\x80\x3f\x20\xc0", **entries)
    assert Origin("", None, tmp_path).score().tolist() == [[1.0, -2.5]]


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs"])
def test_a_damaged_reward_model_is_named(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=r"model\.safetensors is cut short"):
        Origin("", None, tmp_path).score()
