"""Awkward inputs beyond the conformance suite's small shapes."""

import math

import numpy as np
import pytest

from rlnn_core import TensorData

LONG = 100_000


@pytest.mark.parametrize("route", ["eager", "compiled"])
def test_a_hundred_thousand_steps(rl, native, host, route):
    """With a reward of 1 and values of 0, each estimator is a geometric series."""
    ones = native(np.ones((1, LONG)))

    def estimates(ones):
        zeros, steps = ones * 0, {"terminated": ones < 0, "gamma": 0.5}
        return [
            rl.gae(ones, zeros, zeros, **steps, lam=1.0).returns,
            rl.lambda_returns(ones, zeros, **steps, lam=1.0),
            rl.n_step_returns(ones, zeros, **steps, n=10 * LONG),
            rl.vtrace(ones, zeros, zeros, zeros, **steps).returns,
            rl.masked_gae(ones, zeros, ones, 0.5, 1.0).returns,
            rl.rewards_to_go(ones, gamma=0.5),
            rl.rewards_to_go(ones),
        ]

    if route == "compiled":
        estimates = rl.ENGINE.compile(estimates, generate_code=False)
    *discounted, undiscounted = estimates(ones)
    left = np.arange(LONG, 0, -1)[None]
    for returns in discounted:
        np.testing.assert_allclose(host(returns), 2 - 2 * 0.5**left, rtol=1e-6)
    np.testing.assert_array_equal(host(undiscounted), left)


def test_eighty_thousand_samples_in_shuffled_groups(rl, native, host):
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 3, (10_000, 8)) / 2
    expected = (blocks - blocks.mean(1, keepdims=True)) / (
        blocks.std(1, ddof=1, keepdims=True) + 1e-6
    )
    ids, order = np.repeat(rng.permutation(10_000) * 7919 - 5, 8), rng.permutation(80_000)
    got = rl.group_advantages(native(blocks.ravel()[order]), native(ids[order]))
    np.testing.assert_allclose(host(got), expected.ravel()[order], atol=2e-6)


def test_an_unscored_sample_changes_no_other_and_is_counted(rl, native, host):
    rewards, ids = [1.0, 0.0, 0.5, 2.0], [0, 0, 1, 1]
    plain = host(rl.group_advantages(native(rewards), native(ids), scale="batch"))
    more = native([*rewards, math.nan]), native([*ids, 0])
    assert host(rl.group_advantages(*more, scale="batch")).tolist() == [*plain, 0]
    assert int(rl.group_signal(*more).unscored) == 1


def test_an_infinite_reward_shows_in_its_own_group_alone(rl, native, host):
    rewards, ids = native([math.inf, 1.0, 0.0, 2.0]), native([0, 0, 1, 1])
    advantages = host(rl.group_advantages(rewards, ids, scale="none"))
    assert not np.isfinite(advantages[:2]).any()
    assert advantages[2:].tolist() == [-1, 1]
    with pytest.raises(rl.ArgumentValueError, match="rewards holds inf"):
        rl.checked(rl.group_advantages)(rewards, ids)


def test_metrics_merge_across_shards(rl, native):
    rng = np.random.default_rng(0)
    arrays = [native(rng.standard_normal((4, 3))) for _ in range(4)]
    arrays.insert(3, native([[1, 1, 1], [0, 0, 0], [1, 0, 0], [1, 1, 0]]))

    def metrics(rows):
        *batch, reference = (x[rows] for x in arrays)
        return rl.SurrogateLoss(kl_coef=0.1)(*batch, ref_log_probs=reference).metrics

    shards = [slice(0, 1), slice(1, 2), slice(2, 2), slice(2, 4)]
    merged, whole = rl.merge_metrics([metrics(rows) for rows in shards]), metrics(slice(None))
    assert set(whole) == {"clip_fraction", "approx_kl", "kl", "count"}
    assert {k: float(x) for k, x in merged.items()} == pytest.approx(
        {k: float(x) for k, x in whole.items()}
    )


def test_a_wrong_denominator_of_zero_shows(rl, native):
    x = native([1.0, 2.0])
    assert float(rl.aggregate(x, native([0, 0]), denominator=0)) == 0
    assert not math.isfinite(float(rl.aggregate(x, denominator=0)))


def test_the_entropy_filter_example(rl, native, host):
    entropy, mask = native([[0.1, 0.5, 0.9, 0.3, 0.7]]), native([[1, 1, 1, 1, 0]])
    assert host(rl.high_entropy_mask(entropy, mask, quantile=0.5)).tolist() == [[0, 1, 1, 0, 0]]
    assert host(rl.high_entropy_mask(entropy, mask)).tolist() == [[0, 0, 1, 0, 0]]


def test_a_large_vocabulary_stays_accurate(rl, native, host):
    logits = np.random.default_rng(0).standard_normal((1, 150_000))
    expected = logits[0, 7] - np.log(np.exp(logits).sum())
    assert host(rl.token_log_probs(native(logits), native([7])))[0] == pytest.approx(
        expected, abs=3e-5
    )


def test_a_ruled_out_action_is_never_read(rl, native, host):
    q, step = native([[-math.inf, 2.0]]), {"terminated": native([0]), "gamma": 1.0}
    for chooser in ({}, {"selector_q_values": q}, {"next_probs": native([[0.0, 1.0]])}):
        assert host(rl.q_learning_target(native([1.0]), q, **step, **chooser)).tolist() == [3]


def test_a_kl_coefficient_can_always_come_back(rl):
    controller = rl.DoublingKL()
    for _ in range(200):
        controller.update(0.0)
    lowest = controller.coefficient()
    assert controller.update(TensorData(1)) == 2 * lowest > 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rl, x: rl.group_advantages(x[0]), "without group_ids"),
        (lambda rl, x: rl.group_advantages(x, x), "must be flat"),
        (lambda rl, x: rl.group_advantages(x[0], x[0]), "integer dtype"),
        (lambda rl, x: rl.GroupAdvantage(scale="std"), "scale cannot be"),
        (lambda rl, x: rl.GroupAdvantage()(rl.Trajectory(x)), "needs group_ids"),
        (lambda rl, x: rl.combine_rewards(x, weights=[1.0]), "weights one entry for each"),
        (lambda rl, x: rl.policy_loss(x, x, x[0]), "advantages_per='row'"),
        (lambda rl, x: rl.policy_loss(x, x, x, advantages_per="row"), "advantages has shape"),
        (lambda rl, x: rl.policy_loss(x, x, x, kl_coef=0.1), "pass ref_log_probs"),
        (lambda rl, x: rl.policy_loss(x, x, x, surrogate="cispo"), "surrogate must be"),
        (lambda rl, x: rl.SurrogateLoss(rl.Reinforce(), ratio="row"), "has no meaning"),
        (lambda rl, x: rl.ClippedPolicyLoss(dual_clip=0.5), "dual_clip must be above 1"),
        (lambda rl, x: rl.CISPO(min_ratio=2, max_ratio=1), "above max_ratio"),
        (lambda rl, x: rl.reference_kl_penalty(x, x, old_log_probs=x), "k3_ratio"),
        (lambda rl, x: rl.n_step_returns(x, x, terminated=x, n=0), "n must be at least 1"),
        (lambda rl, x: rl.twin_q_target(x, x, x, terminated=x, alpha=1), "go together"),
        (lambda rl, x: rl.q_learning_target(x, x, terminated=x), "last axis for the actions"),
        (
            lambda rl, x: rl.q_learning_target(
                x[0], x, terminated=x[0], next_probs=x, selector_q_values=x
            ),
            "pass one",
        ),
        (lambda rl, x: rl.td3_target_actions(x, x, low=1, high=1), "low must be below high"),
        (lambda rl, x: rl.categorical_target(x[0], x, terminated=x[0], v_min=1, v_max=0), "v_min"),
        (lambda rl, x: rl.sampler_weights(x, x, low=3), "low must not be above high"),
        (lambda rl, x: rl.token_entropy(x, temperature=0), "temperature"),
        (lambda rl, x: rl.high_entropy_mask(x[0]), r"\[batch, time\]"),
        (lambda rl, x: rl.high_entropy_mask(x, quantile=80), "quantile"),
        (lambda rl, x: rl.merge_metrics([{"kl": x}]), "'count' among them"),
        (lambda rl, x: rl.discrete_target_entropy(4, fraction=1), "strictly between"),
        (lambda rl, x: rl.DoublingKL().update(x), "kl must be a scalar"),
        (lambda rl, x: rl.SteppedEntropy().update(math.nan), "entropy must be finite"),
        (lambda rl, x: rl.ProportionalKL(horizon=10).update(0.0, 64), "raise horizon"),
        (lambda rl, x: rl.preset("trl")["gae"], "nothing for 'gae'"),
    ],
)
def test_conflicts_and_mistakes_are_named(rl, native, call, words):
    with pytest.raises(rl.RlnnError, match=words):
        call(rl, native([[1.0, 0.0], [0.0, 1.0]]))


def test_lone_samples_in_a_batch_with_no_spread_keep_their_reward(rl, native, host):
    got = rl.group_advantages(native([5.0, 5.0]), native([0, 1]), scale="batch", singleton="reward")
    assert host(got) == pytest.approx([5, 5], rel=1e-5)


def test_a_kl_that_is_off_cannot_spoil_the_loss(rl, native):
    x, ruled_out = native([0.0]), native([-math.inf])
    assert (
        float(rl.policy_loss(x, x, x + 1, ref_log_probs=ruled_out, kl_estimator="k1").value) == -1
    )


def test_too_many_samples_as_an_array_are_refused(rl, native):
    with pytest.raises(rl.DivergedError):
        rl.ProportionalKL().update(0.0, native(60_000))
