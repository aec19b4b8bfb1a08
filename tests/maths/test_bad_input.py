import math

import numpy as np
import pytest

import rlnn_core
from rlnn_core import TensorData


def test_a_column_against_a_vector(rl, native):
    vector, column = native([1.0, 2.0]), native([[1.0], [2.0]])
    with pytest.raises(rl.ShapeError, match=r"returns has shape \(2, 1\).*\(2,\).*squeeze"):
        rl.clipped_value_loss(vector, vector, column)


@pytest.mark.parametrize("other", [np.ones(2, "f"), TensorData([1, 1])])
def test_mixed_frameworks(rl, native, other):
    x = native([1.0, 2.0])
    for call in (rl.ppo_policy_loss, rl.ClippedPolicyLoss()):
        with pytest.raises(rl.MixedBackendsError, match="advantages"):
            call(x, x, other)


def test_a_class_refuses_another_frameworks_arrays(rl):
    x = TensorData([1.0]).to_native("jax" if rl.ENGINE.name == "torch" else "torch")
    with pytest.raises(rl.MixedBackendsError, match=f"this is the {rl.ENGINE.name} backend"):
        rl.ClippedValueLoss()(x, x, x)


@pytest.mark.parametrize("gamma", [-0.1, 1.01, math.nan, np.float32(2), np.array(2.0)])
def test_gamma_out_of_range(rl, native, gamma):
    x = native([1.0])
    with pytest.raises(rl.ArgumentValueError, match=r"gamma must be in \[0, 1\]"):
        rl.gae(x, x, x, terminated=x, gamma=gamma)
    with pytest.raises(rl.ArgumentValueError, match="gamma"):
        rl.GAE(gamma)


def test_a_numpy_setting_does_not_widen_the_result():
    x = np.ones(2, "f")
    assert rlnn_core.masked_gae(x, x, x, np.float64(0.9)).advantages.dtype == np.float32


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda rl, x: rl.whiten([1.0]), TypeError, "x must be a backend's array"),
        (lambda rl, x: rl.whiten(x, ddof=2), ValueError, "ddof"),
        (lambda rl, x: rl.aggregate(x, reduce="mean"), ValueError, "did you mean 'row_mean'"),
        (lambda rl, x: rl.aggregate(x, reduce="none", denominator=2), ValueError, "denominator"),
        (lambda rl, x: rl.aggregate(x, denominator=-1), ValueError, "denominator"),
        (lambda rl, x: rl.aggregate(x, denominator=x), ValueError, "must be a scalar"),
        (lambda rl, x: rl.gae(x, x, x, terminated=None), TypeError, "terminated"),
        (lambda rl, x: rl.gae(x, x, x, terminated=x, axis=1), ValueError, "axis 1"),
        (lambda rl, x: rl.gae(x, x, x, terminated=x, lam="1"), TypeError, "lam"),
        (lambda rl, x: rl.ppo_policy_loss(x > 0, x, x), TypeError, "log_probs must be floating"),
        (lambda rl, x: rl.ppo_policy_loss(x, x, x, x, -1), ValueError, "clip_eps"),
        (lambda rl, x: rl.reference_kl_penalty(x, x, estimator="k9"), ValueError, "estimator"),
        (lambda rl, x: rl.response_logp_positions(x, 2), TypeError, "integer dtype"),
        (lambda rl, x: rl.GAE()(rl.Trajectory(x, values=x)), ValueError, "next_values, term"),
        (lambda rl, x: rl.GAE()(x), TypeError, "takes a Trajectory"),
        (lambda rl, x: rl.Trajectory(x, done=x), TypeError, "terminated and truncated"),
        (lambda rl, x: rl.value_and_grad(lambda x: 1.0, x), TypeError, "Loss or an array"),
        (lambda rl, x: rl.Trajectory(x, x), TypeError, "by position"),
        (lambda rl, x: rl.value_and_grad(lambda x: x, x), ValueError, "scalar"),
        (lambda rl, x: rl.EntropyTuner(device="abacus"), ValueError, "device 'abacus'"),
    ],
)
def test_errors_are_rlnns_and_built_in(rl, native, call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(rl, native([1.0, 0.0]))
    assert isinstance(caught.value, rl.RlnnError)


def test_tensor_data_values_are_always_checked(rl):
    good, bad = TensorData([[1, 1]]), TensorData([[1, math.nan]])
    for loss in (rl.ppo_policy_loss, rl.ClippedPolicyLoss()):
        with pytest.raises(rl.ArgumentValueError, match=r"advantages holds nan at \[0, 1\]"):
            loss(good, good, bad)
        with pytest.raises(rl.ArgumentValueError, match=r"mask holds 0\.5"):
            loss(good, good, good, TensorData([[1, 0.5]]))
    assert float(rl.ppo_policy_loss(good, good, bad, TensorData([[1, 0]]))) == -1
    with pytest.raises(rl.ArgumentValueError, match=r"prompt_lens holds 0.*at least 1"):
        rl.response_logp_positions(TensorData([2, 0]), 3)


def test_the_value_after_a_termination_is_never_read(rl):
    one, nan = TensorData([1]), TensorData([math.nan])
    assert rl.gae(one, one, nan, terminated=one).returns == one


def test_checked_names_the_argument_inside_a_users_function(rl, native):
    good, bad = native([1.0, 1.0]), native([1.0, math.inf])

    def own_loss(x, reference):
        return rl.reference_kl_penalty(x, reference) * 2

    with pytest.raises(rl.ArgumentValueError, match=r"ref_log_probs holds inf at \[1\]"):
        rl.checked(own_loss)(good, bad)
    assert math.isfinite(float(own_loss(good, bad)))


def test_checked_covers_plain_arithmetic(rl, native):
    with pytest.raises(rl.ArgumentValueError, match="second holds nan"):
        rl.checked(lambda first, second: first + second)(native([1.0]), native([math.nan]))


def test_checked_keeps_gradients_and_refuses_tracing(rl, native, host):
    x = native([1.0, 3.0])
    _, gradient = rl.value_and_grad(rl.checked(rl.aggregate), x)
    assert host(gradient).tolist() == [0.5, 0.5]
    with pytest.raises(rl.TracingError):
        rl.ENGINE.vmap(rl.checked(rl.aggregate))(x)


@pytest.mark.parametrize("action", [-1, 2, -100])
def test_an_action_out_of_range_shows(rl, native, host, action):
    policy = rl.Categorical(native([[0.0, 1.0]]))
    assert np.isnan(host(policy.log_prob(native([action])))).all()
    with pytest.raises(rl.ArgumentValueError, match=f"actions holds {action}"):
        rl.checked(policy.log_prob)(native([action]))


def test_logits_that_define_no_distribution(rl, native, host):
    policy = rl.Categorical(native([[0.0, math.nan], [-math.inf, -math.inf], [0.0, 9.0]]))
    assert (
        host(policy.mode()).tolist()
        == host(policy.sample(native([0.5] * 3))).tolist()
        == [-1, -1, 1]
    )
    with pytest.raises(rl.ArgumentValueError, match="at least one choice"):
        rl.Categorical(TensorData([[-math.inf]])).entropy()


def test_logits_masked_with_the_lowest_float_keep_a_finite_gradient(rl, native, host):
    def loss(logits):
        return 5 * rl.aggregate(rl.Categorical(logits).entropy(mask=native([1, 0])))

    logits = native([[0, 1, np.finfo("f").min], [-math.inf] * 3])
    assert np.isfinite(host(rl.value_and_grad(loss, logits)[1])).all()


def test_an_absent_device_is_refused(rl):
    with pytest.raises(rl.BackendError, match=r"'tpu:9' is not present.*cpu"):
        rl.ENGINE.runtime("tpu:9")
