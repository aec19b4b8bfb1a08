import copy
import pickle

import numpy as np
import pytest
import torch

from rlnn_core import ArgumentTypeError, ArgumentValueError, ShapeError, TensorData


def test_flat_data_is_laid_out_by_rows():
    data = TensorData([1, 2, 3, 4, 5, 6], (2, 3))
    assert (data.shape, data.ndim, data.numel, data.dtype) == ((2, 3), 2, 6, np.float32)
    assert data.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]


def test_empty_and_scalar_shapes():
    assert TensorData.zeros([0]).is_empty
    assert not TensorData.ones([]).is_empty
    assert float(TensorData.ones([])) == 1.0
    assert TensorData.zeros(2) == TensorData([0, 0])


def test_it_is_a_value():
    source = np.array([1.0, np.nan], "f")
    data = TensorData(source)
    source[0] = 5
    assert data == TensorData([1.0, np.nan])
    assert data != TensorData([[1.0, np.nan]])
    assert data != TensorData([2.0, np.nan])
    twin = copy.copy(data)
    twin.numpy()[0] = 7
    assert data.numpy()[0] == 1


def test_pickle_keeps_the_dtype():
    loaded = pickle.loads(pickle.dumps(TensorData([2**40 + 1], dtype="int64")))
    assert loaded.numpy().tolist() == [2**40 + 1]


def test_array_protocols():
    data = TensorData([[1, 2]])
    for other in (np.asarray(data), np.from_dlpack(data), torch.from_dlpack(data)):
        assert other.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([1, 2, 3], (2, 2)), ShapeError, "holds 4 values, but data has 3"),
        (([1, 2], (-1, -2)), ShapeError, "negative"),
        (([1, 2], (2.0,)), ArgumentTypeError, "shape"),
        (([[1], [2, 3]],), ShapeError, "rectangular"),
        ((["1"],), ArgumentTypeError, "real numbers"),
        (([None],), ArgumentTypeError, "real numbers"),
        (([1j],), ArgumentTypeError, "real numbers"),
        (([2**24 + 1],), ArgumentValueError, "dtype='int64'"),
        (([1e300],), ArgumentValueError, "dtype='float64'"),
    ],
)
def test_bad_construction(arguments, error, words):
    with pytest.raises(error, match=words):
        TensorData(*arguments)


def test_a_fraction_does_not_become_an_integer():
    with pytest.raises(ArgumentValueError, match=r"1\.5"):
        TensorData([1.5], dtype="int32")


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "bool"])
@pytest.mark.parametrize("values", [1, [[1, 0], [1, 1]], []])
def test_round_trip(rl, dtype, values):
    data = TensorData(values, dtype=dtype)
    array = data.to_native(rl.ENGINE.name, device="cpu")
    assert rl.ENGINE.owns(array)
    back = TensorData.from_native(array)
    assert back == data
    assert back.dtype == dtype


def test_bfloat16_widens(rl, native):
    xp = rl.ENGINE.xp
    half = xp.astype(native([1.5, -3.0]), xp.bfloat16)
    assert TensorData(half) == TensorData.from_native(half) == TensorData([1.5, -3.0])
    assert TensorData.from_native(half).dtype == np.float32


def test_a_tensor_that_needs_a_gradient_is_copied():
    tensor = torch.ones(2, 2, requires_grad=True)
    data = TensorData((tensor * 2).T)
    data.to_native("torch").add_(1)
    assert data == TensorData([[2, 2], [2, 2]])


def test_jax_refuses_an_integer_that_it_would_wrap():
    with pytest.raises(ArgumentValueError, match="jax_enable_x64"):
        TensorData([2**40 + 1], dtype="int64").to_native("jax")


def test_a_list_of_native_arrays(rl, native):
    half = rl.ENGINE.xp.astype(native([1.5]), rl.ENGINE.xp.bfloat16)
    assert TensorData([half, half]) == TensorData([[1.5], [1.5]])


def test_a_traced_array_is_refused(rl, native):
    with pytest.raises(rl.TracingError):
        rl.ENGINE.vmap(TensorData)(native([[1.0]]))
