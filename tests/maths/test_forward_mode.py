"""Forward mode agrees with reverse mode, through each custom gradient and kernel too."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import rlnn_jax
import rlnn_torch
from rlnn_conformance.inputs.strategies import floats_of
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.specs import SPECS

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
LAYER = [RNG.normal(size=shape) for shape in ((3, 4), (7, 4), (7,))]
TANGENTS = [RNG.normal(size=x.shape) for x in LAYER]
IDS, MASK = np.array([0, 6, 3]), np.array([True, False, True])


def jvp(rl, fn, arrays, tangents):
    """The tangents of a list of outputs."""
    if rl.ENGINE.name == "mlx":
        return mx.jvp(fn, list(arrays), list(tangents))[1]
    own = jax.jvp if rl.ENGINE.name == "jax" else torch.func.jvp
    return own(fn, tuple(arrays), tuple(tangents))[1]


def scorers(rl, ids, mask, **settings):
    """With slices, and with whole logits."""

    def sliced(hidden, weight, bias):
        return list(
            rl.linear_log_probs(hidden, weight, ids, mask, bias=bias, entropy=True, **settings)
        )

    def full(hidden, weight, bias):
        logits = hidden @ weight.T + bias
        entropy = rl.token_entropy(logits, mask, temperature=settings.get("temperature", 1.0))
        return [rl.token_log_probs(logits, ids, mask, **settings), entropy]

    return sliced, full


def test_linear_log_probs_has_the_right_tangents(rl, native, host):
    def plain(step):
        layer = (x + step * tangent for x, tangent in zip(LAYER, TANGENTS, strict=True))
        return np.array(scorers(rl, IDS, MASK, temperature=0.7)[1](*layer))

    sliced, _ = scorers(rl, native(IDS), native(MASK), temperature=0.7)
    got = jvp(rl, sliced, map(native, LAYER), map(native, TANGENTS))
    np.testing.assert_allclose(
        [host(x) for x in got], (plain(1e-6) - plain(-1e-6)) / 2e-6, atol=2e-5
    )


@slow
@pytest.mark.parametrize("settings", [{}, {"top_k": 50}])
@pytest.mark.parametrize("moved", [0, 1, 2])
def test_many_slices_and_one_moving_argument(rl, native, host, settings, moved):
    rng = np.random.default_rng(1)
    layer = [native(rng.normal(size=shape)) for shape in ((600, 4), (5000, 4), (5000,))]
    tangent = native(rng.normal(size=layer[moved].shape))
    ids, mask = native(rng.integers(5000, size=600)), native(rng.random(600) < 0.9)
    ours, theirs = (
        jvp(rl, lambda x, f=f: f(*layer[:moved], x, *layer[moved + 1 :]), [layer[moved]], [tangent])
        for f in scorers(rl, ids, mask, **settings)
    )
    for got, expected in list(zip(ours, theirs, strict=True))[: 1 if settings else 2]:
        np.testing.assert_allclose(host(got), host(expected), atol=1e-4)


def test_torch_takes_dual_tensors_and_hessians():
    layer = tuple(map(torch.tensor, LAYER))
    results = []
    for fn in scorers(rlnn_torch, torch.tensor(IDS), torch.tensor(MASK)):
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, layer, map(torch.tensor, TANGENTS))
            tangents = [forward_ad.unpack_dual(x).tangent for x in fn(*duals)]
        hessian = torch.func.hessian(lambda *x, fn=fn: sum(fn(*x)).sum(), (0, 1, 2))(*layer)
        results.append((tangents, torch.func.jacfwd(fn, (0, 1, 2))(*layer), hessian))
    torch.testing.assert_close(*results)


@slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacfwd(f, (0, 1, 2)),
        lambda f: jax.hessian(f, (0, 1, 2)),
        lambda f: jax.jacfwd(jax.jacfwd(f, 1)),
        lambda f: lambda *x: jax.linearize(f, *x)[1](*x),
        lambda f: jax.grad(jax.checkpoint(f), (0, 1, 2)),
        lambda f: jax.grad(
            lambda h, w, b: jax.vmap(f, (2, None, None))(jnp.stack([h, -h], 2), w, b).sum(),
            (0, 1, 2),
        ),
        lambda f: jax.grad(
            lambda h, w, b: jax.vmap(f, (None, 0, None))(h, jnp.stack([w, -w]), b).sum(), (0, 1, 2)
        ),
    ],
    ids=["jacfwd", "hessian", "twice", "linearize", "checkpoint", "tokens", "weights"],
)
def test_jax_composes_its_transforms(transform):
    ours, theirs = (
        jax.tree.leaves(jax.jit(transform(lambda *x, f=f: sum(f(*x)).sum()))(*LAYER))
        for f in scorers(rlnn_jax, jnp.asarray(IDS), jnp.asarray(MASK))
    )
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-5)


@slow
@pytest.mark.parametrize(
    "name", [name for name, x in SPECS.items() if x.differentiable and "state" not in x.traits]
)
def test_every_function_has_the_tangent_of_its_gradient(rl, host, name):
    """A constant's is 0, whether or not a kernel takes the call."""
    spec, rng = SPECS[name], np.random.default_rng(0)
    subject = Subject(spec, rl.ENGINE, getattr(rl, name.partition(".")[0]))
    for case in spec.samples[: 1 if rl.ENGINE.name == "jax" else 8]:
        arguments = subject.native(case)
        weights = [
            rng.normal(size=x.shape) if x.dtype.kind == "f" else x for x in spec.expected(case)
        ]
        pulls = [subject.array(x) for x in weights]
        for key, array in floats_of(case).items():

            def total(x, key=key, arguments=arguments, pulls=pulls):
                return [subject.weighted_sum(subject.call({**arguments, key: x}), pulls)]

            tangent = rng.normal(size=array.shape)
            (got,) = jvp(rl, total, [arguments[key]], [subject.array(tangent)])
            terms = subject.gradient(case, key, weights) * tangent
            assert abs(host(got) - terms.sum()) <= 1e-5 * (1 + np.abs(terms).sum()), (key, case)
