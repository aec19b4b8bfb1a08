import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlnn_jax import xp


def test_a_compiled_expm1_keeps_float32s_accuracy_at_every_size():
    sizes = np.concatenate([np.geomspace(1e-30, 80, 2000), np.linspace(0.2, 0.3, 2000)])
    x = np.concatenate([sizes, -sizes, [0, np.inf, -np.inf, np.nan]]).astype("f")
    np.testing.assert_allclose(jax.jit(xp.expm1)(x), np.expm1(x.astype(float)), rtol=6e-7)


def test_its_derivatives_are_exp():
    x = np.linspace(-2, 20, 89, dtype="f")
    for derivative in (jax.grad(xp.expm1), jax.grad(jax.grad(xp.expm1))):
        np.testing.assert_allclose(jax.vmap(derivative)(x), np.exp(x), rtol=1e-6)


@pytest.mark.parametrize("shape", [(2**14,), (5, 4096), (5, 4097), (2048, 16)])
@pytest.mark.parametrize("share", [0.3, 1.0])
def test_a_large_mask_is_counted_exactly(shape, share):
    masks = np.random.default_rng(0).random((2, *shape)) < share
    counts = jax.jit(jax.vmap(xp.count_nonzero))(masks)
    assert counts.tolist() == [mask.sum() for mask in masks]
    assert counts.dtype == jnp.count_nonzero(masks).dtype


def test_a_mask_of_unknown_size_is_counted():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4096"), bool)
    exported = jax.export.export(jax.jit(xp.count_nonzero))(shape)
    assert exported.call(np.ones((5, 4096), bool)) == 5 * 4096
