import numpy as np
import pytest

from rlnn_core import RlnnError, TensorData, overlong_penalty


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "float32"])
def test_lengths_of_any_dtype_never_wrap_around(dtype):
    lengths = np.array([0, 200, 250], dtype)
    assert overlong_penalty(lengths, 300, 100, coef=2.0).tolist() == [0, 0, -1]


@pytest.mark.parametrize(
    ("lengths", "options", "words"),
    [
        ([3], {}, "lengths must be a backend's array"),
        (TensorData([3, -1]), {}, r"lengths holds -1.0 at \[1\]"),
        (np.array([3]), {"limit": 0}, "limit must be at least 1"),
        (np.array([3]), {"buffer": 0}, "buffer must be at least 1"),
        (np.array([3]), {"buffer": 9}, "buffer must be at most 8"),
        (np.array([3]), {"buffer": 0.25}, "buffer must be a whole number"),
        (np.array([3]), {"coef": -1}, "coef must be finite and at least 0"),
        (np.array([3]), {"capped": 1}, "capped must be True or False"),
    ],
)
def test_bad_input_is_refused(lengths, options, words):
    with pytest.raises(RlnnError, match=words):
        overlong_penalty(lengths, **{"limit": 8, "buffer": 2, **options})
