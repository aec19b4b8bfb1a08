import json
import pickle

import numpy as np
import pytest
from folders import CASES_FOLDER

RECORDED = json.loads((CASES_FOLDER / "memory_norms.json").read_text())
X = np.random.default_rng(0).standard_normal((3, 2, 4))


def natively_compiled(rl, fn, module):
    """`fn(module, x)` under the framework's own compiler, as its users write that."""
    if rl.ENGINE.name == "torch":
        import torch

        torch.compiler.reset()
        run = torch.compile(fn, fullgraph=True, backend="aot_eager")
        return lambda x: run(module, x)
    if rl.ENGINE.name == "jax":
        from flax import nnx

        return lambda x, run=nnx.jit(fn): run(module, x)  # noqa: B008
    import mlx.core as mx

    return mx.compile(lambda x: fn(module, x), inputs=module.state, outputs=module.state)


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
def test_recorded_norms(case, rl, native, host):
    norm = rl.memory_norm(case["norm_type"], case["dim"], **case["options"])
    runtime = rl.ENGINE.runtime()
    given = {k.removeprefix("norm."): np.array(x, "f") for k, x in case["parameters"].items()}
    if not case["options"].get("use_gate", True):
        given.pop("gate", None)
    own = runtime.weights(norm, trained=True)
    assert {k: x.shape for k, x in own.items()} == {k: x.shape for k, x in given.items()}
    runtime.set_weights(norm, given)
    for call in case["calls"]:
        getattr(norm, call["mode"])()
        np.testing.assert_allclose(host(norm(native(call["input"]))), call["output"], atol=1e-5)
        if "ema_rms_after" in call:
            held = runtime.weights(norm)["ema_rms"]
            np.testing.assert_allclose(held, call["ema_rms_after"], atol=1e-5)


@pytest.mark.parametrize("kind", ["rms", "adaptive", "positional"])
@pytest.mark.slow_on("jax")
def test_an_empty_slot_has_a_finite_gradient_twice_over(kind, rl, native, host):
    norm, runtime = rl.memory_norm(kind, 4, num_slots=2), rl.ENGINE.runtime()
    optimizer, x = runtime.optimizer([norm], rl.Adam()), native(X * [[[0], [1]]])
    for _ in range(2):  # The second backward pass would fail on a statistic with a history.
        _, size = optimizer.minimize(lambda m: rl.Loss(m(x).sum(), {}), native(0.1))
        assert 0 < host(size) < np.inf
    assert kind == "rms" or runtime.weights(norm)["ema_rms"].min() < 1
    norm.eval()
    _, gradient = rl.ENGINE.value_and_grad(lambda x: (norm(x).sum(), ()), x)
    assert np.isfinite(host(gradient)).all()


def test_state_is_right_under_the_native_compiler(rl, native, host):
    eager, traced = (rl.memory_norm("adaptive", 4) for _ in range(2))
    memory = rl.short_term_memory(2, 4, 2, init_type="zeros")
    memory.batched(3)
    normed = natively_compiled(rl, lambda norm, x: norm(x), traced)
    add = natively_compiled(rl, lambda m, x: (m.update_layer(0, m(0) + x), m())[1], memory)
    for scale in (1.0, 2.0, 3.0):
        x = native(X * scale)
        np.testing.assert_allclose(host(normed(x)), host(eager(x)), rtol=1e-5)
        add(x)
    np.testing.assert_allclose(host(memory()), [6 * X, 0 * X], rtol=1e-5)
    with pytest.raises(Exception, match="freeze this draw"):
        natively_compiled(rl, lambda m, x: m.reset(), memory)(x)


def test_a_short_term_memory_grows_averages_and_resets(rl, native, host):
    memory = rl.short_term_memory(2, 4, 2, init_type="ones")
    before = memory()
    memory.update_layer(1, native(X))
    np.testing.assert_allclose(host(memory()), [np.ones_like(X), X], rtol=1e-6)
    assert host(before).tolist() == np.ones((2, 1, 2, 4)).tolist()
    memory.single(keep_mean=True)
    np.testing.assert_allclose(host(memory(1)), X.mean(0, keepdims=True), atol=1e-6)
    memory.batched(500, "uniform")
    memory.reset("standard")
    assert host(memory()).std() == pytest.approx(1, abs=0.05)
    memory.resize(5)
    drawn = host(memory())
    assert (drawn.shape, drawn.min() >= 0, round(float(drawn.max()), 2)) == (
        (2, 500, 5, 4),
        True,
        0.02,
    )
    with pytest.raises(rl.ShapeError, match="3 rows, and the memory 500"):
        memory.update_all(native(np.zeros((2, 3, 5, 4))))


def test_a_trainable_memory_learns_its_start_until_frozen(rl, native, host):
    memory, runtime = rl.short_term_memory(1, 4, 2, is_trainable=True), rl.ENGINE.runtime()
    start = host(memory()).copy()

    def loss(memory):
        memory.batched(3)
        return rl.Loss(memory().sum(), {})

    runtime.optimizer([memory], rl.Adam()).minimize(loss, native(0.5))
    memory.freeze_start()
    memory.reset()
    np.testing.assert_allclose(host(memory()), np.repeat(start - 0.5, 3, 1), atol=1e-5)
    assert runtime.weights(memory, trained=True) == {}


@pytest.mark.slow_on("jax")
def test_a_single_memory_is_written_for_every_row(rl, native, host):
    write, encoded = rl.memory_attention(1, 4), native(X[None])
    one, three = (native(np.ones((1, rows, 5, 4))) for rows in (1, 3))
    np.testing.assert_allclose(host(write(one, encoded)), host(write(three, encoded)), atol=1e-6)
    with pytest.raises(rl.ShapeError, match="memory has shape"):
        write(three[:, :2], encoded)


def test_bad_settings_are_named(rl):
    for make, message in (
        (lambda: rl.memory_norm("rsm", 4), "did you mean 'rms'"),
        (lambda: rl.memory_norm("positional", 4), "num_slots"),
        (lambda: rl.memory_attention(1, 6, num_heads=2), "num_heads"),
        (lambda: rl.memory_attention(1, 4, per_slot_gate=True), "use_gated_residual"),
        (lambda: rl.short_term_memory(1, 4, 2, init_type="gauss"), "init_type"),
    ):
        with pytest.raises(rl.ArgumentValueError, match=message):
            make()


def test_layers_pickle(rl, native, host):
    norm, memory = rl.memory_norm("adaptive", 4), rl.short_term_memory(1, 4, 2, is_trainable=True)
    norm(native(X))
    twin, other = pickle.loads(pickle.dumps((norm, memory)))
    np.testing.assert_array_equal(host(twin(native(X))), host(norm(native(X))))
    np.testing.assert_array_equal(host(other()), host(memory()))


def test_torch_layers_keep_half_precision_and_load_another_batch():
    import torch

    import rlnn_torch as rl

    memory = rl.short_term_memory(1, 4, 2).bfloat16()
    write = rl.memory_attention(1, 4, num_slots=2, norm_type="positional").bfloat16()
    memory.reset()
    memory.update_all(new := write(memory(), torch.tensor(X[None]).bfloat16()))
    assert {new.dtype, memory().dtype, write.layer0_norm_ema_rms.dtype} == {torch.bfloat16}
    fresh = rl.short_term_memory(1, 4, 2)
    fresh.load_state_dict(memory.state_dict())
    assert torch.equal(fresh(), new.float())


def test_mlx_keeps_state_out_of_the_gradient_when_unfrozen():
    import rlnn_mlx as rl

    assert set(rl.memory_norm("adaptive", 4).freeze().unfreeze().trainable_parameters()) == {
        "gate",
        "scale",
    }
