import math
import pickle

import jax
import numpy as np
import pytest

import rlnn_jax
from rlnn_core import TensorData

# α after 1, 2, 10, 100 and 1000 updates, from the update rule in float64.
ALPHAS = {
    0.01: [0.9900498, 0.9802023, 0.9051826, 0.4287992, 0.0349454],
    0.0: [0.9900498, 0.9802014, 0.9051421, 0.4271120, 0.0309878],
}


@pytest.mark.parametrize("decay", ALPHAS)
@pytest.mark.slow_on("mlx")
def test_reference_table(rl, native, decay):
    tuner, log_probs = rl.EntropyTuner(0.01, weight_decay=decay), native([-2.0] * 4)
    losses, alphas = [], []
    for _ in range(1000):
        losses.append(tuner.update(log_probs, -1.0))
        alphas.append(tuner.alpha())
    np.testing.assert_allclose(losses[:2], [3.0, 2.97015], atol=1e-6)
    np.testing.assert_allclose(
        [alphas[n - 1] for n in (1, 2, 10, 100, 1000)], ALPHAS[decay], atol=1e-6
    )


@pytest.mark.parametrize(("log_prob", "rises"), [(2.0, True), (0.0, False)])
def test_alpha_rises_while_entropy_is_below_target(rl, log_prob, rises):
    tuner = rl.EntropyTuner()
    assert tuner.alpha() == 1
    assert isinstance(tuner.update(TensorData([[log_prob]]), -1), float)
    assert (tuner.alpha() > 1) == rises


@pytest.mark.parametrize("hosted", [True, False])
@pytest.mark.parametrize(
    ("log_probs", "target", "words"),
    [
        ([math.nan], -1, "log_probs holds nan"),
        ([-math.inf], -1, "log_probs holds -inf"),
        ([], -1, "log_probs is empty"),
        ([1.0], math.nan, "target_entropy"),
        ([1e30], -1, "overflows"),
    ],
)
def test_bad_input_leaves_the_state_alone(rl, native, hosted, log_probs, target, words):
    tuner = rl.EntropyTuner()
    tuner.update(native([1.0]), -2)
    before = [TensorData(x) for x in tuner.state]
    with pytest.raises(rl.RlnnError, match=words):
        tuner.update(TensorData(log_probs) if hosted else native(log_probs), target)
    assert [TensorData(x) for x in tuner.state] == before


def test_compiled_steps_equal_eager_updates(rl, native, compiled):
    tuner = rl.EntropyTuner(0.1)
    step, state = compiled(tuner.step), tuner.init()
    for value in (-2.0, 3.0, 0.5):
        state, loss = step(state, native([value]), -1.0)
        assert float(loss) == pytest.approx(tuner.update(native([value]), -1.0), rel=1e-6)
    assert math.exp(float(state.log_alpha)) == pytest.approx(tuner.alpha(), rel=1e-6)


def test_the_eager_shell_fails_under_tracing(rl, native):
    tuner = rl.EntropyTuner()
    with pytest.raises(rl.TracingError, match=r"init\(\) and step\(\)"):
        rl.ENGINE.vmap(lambda x: x * tuner.update(x, -1))(native([[1.0]]))
    assert tuner.alpha() == 1


def test_jit_cannot_freeze_alpha():
    tuner = rlnn_jax.EntropyTuner()
    with pytest.raises(rlnn_jax.TracingError, match="alpha"):
        jax.jit(lambda x: x * tuner.alpha())(1.0)


def test_saved_state_goes_on_as_if_unbroken(rl, native):
    first, second = rl.EntropyTuner(0.1), rl.EntropyTuner(0.1)
    first.update(native([-2.0]), -1)
    saved = pickle.dumps(rl.EntropyTunerState(*map(TensorData.from_native, first.state)))
    second.state = pickle.loads(saved)
    assert second.update(native([4.0]), -1) == first.update(native([4.0]), -1)
    assert second.alpha() == first.alpha()
