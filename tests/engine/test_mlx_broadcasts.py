"""The gradient of a broadcast is a sum, which MLX's CPU takes left to right."""

import math

import mlx.core as mx
import numpy as np
import pytest

from rlnn_conformance import reproduce
from rlnn_core import BaseEngine
from rlnn_mlx import ENGINE, xp

LONG = xp.MOST_PLAIN_COPIES + 1


def test_the_gradient_of_entropy_over_a_large_vocabulary():
    draws = ["real", 1515489023, 9, "unlike rows", 1]
    reproduce("token_entropy.gradients_match_oracle", draws, engine="mlx")


@pytest.mark.parametrize(
    ("own", "shape"),
    [
        ((2, 1), (2, 262_145)),
        ((3,), (33_000, 3)),
        ((), (100, 100, 100)),
        ((1, 2, 1), (129, 2, 128)),
        ((2, 1), (2, LONG)),
    ],
)
def test_a_broadcast_keeps_its_values_and_an_accurate_gradient(own, shape):
    x = mx.arange(math.prod(own), dtype=mx.float32).reshape(own)
    assert mx.array_equal(xp.broadcast_to(x, shape), mx.broadcast_to(x, shape))
    gradient = mx.grad(lambda x: mx.sum(0.1 * xp.broadcast_to(x, shape)))(x)
    np.testing.assert_allclose(gradient, 0.1 * math.prod(shape) / x.size, rtol=5e-6)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: mx.grad(lambda x: mx.sum(mx.grad(f)(x) * x))(x),
        lambda f, x: mx.jvp(f, [x], [mx.cos(x)])[1][0],
        lambda f, x: mx.jvp(mx.grad(f), [x], [mx.cos(x)])[1][0],
        lambda f, x: mx.vmap(mx.grad(f))(x),
        lambda f, x: mx.grad(lambda x: mx.sum(mx.vmap(f, 1)(x.T)))(x),
        lambda f, x: ENGINE.compile(lambda x: [mx.grad(f)(x)], generate_code=False)(x)[0],
        pytest.param(lambda f, x: mx.compile(mx.grad(f))(x), marks=pytest.mark.slow),
    ],
    ids=["twice", "jvp", "jvp of grad", "vmap of grad", "grad of vmap", "traced", "compiled"],
)
def test_a_long_log_softmax_takes_the_transforms_that_the_default_does(transform):
    logits = mx.array(np.random.default_rng(0).normal(size=(2, LONG)).astype("f"))
    got, expected = (
        np.array(transform(lambda x, f=f: xp.sum(mx.exp(f(x)) * f(x)), logits))
        for f in (ENGINE.log_softmax, lambda x: BaseEngine.log_softmax(ENGINE, x))
    )
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
