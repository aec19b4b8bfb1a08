"""Small inputs that other libraries got wrong. Each function here solves one with rlnn."""

import json
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from folders import CASES_FOLDER
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stepping import stay, stepper
from toy_envs import Scripted

from rlnn_core import TensorData
from rlnn_core.control.experience.collector import Collector
from rlnn_core.control.experience.normalizers import RewardScaler

CASES = json.loads((CASES_FOLDER / "faults.json").read_text())["cases"]
# These are run on two real ranks, by test_data_parallel.py.
ON_RANKS = {"B29", "B30"}


def b01(rl, native, **inputs):
    return rl.gae(**inputs).advantages


def b02(rl, native, truncated, **inputs):
    target = rl.td_target(**inputs)
    assert TensorData(target) == TensorData(rl.n_step_returns(**inputs, truncated=truncated, n=1))
    return target


def next_step_rollout(rewards, terminated):
    """What the collector makes of a stream whose step after each end is only a reset."""
    rewards, ends = (TensorData(x).numpy()[0] for x in (rewards, terminated))
    script = [(rewards[t], bool(ends[t])) for t in range(len(ends)) if t == 0 or not ends[t - 1]]
    envs = SyncVectorEnv([lambda: Scripted(script)], autoreset_mode=AutoresetMode.NEXT_STEP)
    return Collector(stepper(envs), 0).collect(stay, len(ends))


def b06(rl, native, rewards, values, next_values, terminated, truncated, gamma):
    mask = native(next_step_rollout(rewards, terminated).mask)
    targets = rl.td_target(rewards, next_values, terminated=terminated, gamma=gamma)
    return {"mask": mask, "loss": rl.squared_value_loss(values, targets, mask, scale=1.0)}


def b07(rl, native, rewards, terminated, truncated, gamma):
    scaler, rollout = RewardScaler(gamma), next_step_rollout(rewards, terminated)
    for part in (slice(0, 1), slice(1, 4), slice(4, None)):
        scaler(type(rollout)(*(field[:, part] for field in rollout)))
    return {"count": scaler.count, "mean": scaler.mean, "var": scaler.variance}


def b08(rl, native, advantages, mask, eps):
    return rl.whiten(advantages, mask, ddof=1, eps=eps)


def b09(rl, native, dtype=None, **inputs):
    return rl.group_advantages(**inputs)


b12 = b09


def b11(rl, native, token_loss, mask):
    return rl.aggregate(token_loss, mask)


def b17(rl, native, advantages, mask):
    return [rl.aggregate(advantages[i], mask[i], reduce="row_mean") for i in range(2)]


def b19(rl, native, rewards, mask, gamma):
    return rl.rewards_to_go(rewards, mask, gamma=gamma)


def b21(rl, native, token_ids, eos_id, pad_id):
    return rl.completion_mask(token_ids, eos_id)


def b23(rl, native, mask):
    return rl.position_ids(mask)


def b24(rl, native, logp, ref_logp, max_log_ratio, dtype):
    return rl.reference_kl_penalty(logp, ref_logp, reduce="none")


def expected_kl_gradient(rl, native, logits, ref_logits, estimator, sampler_logits=None):
    """Summed exactly over the actions of the sampler, which by default is the policy itself."""
    xp, actions = rl.ENGINE.xp, native(np.arange(3))

    def log_probs(x):
        return rl.token_log_probs(xp.stack([x] * 3), actions)

    sampler = log_probs(logits if sampler_logits is None else sampler_logits)
    old = {} if sampler_logits is None else {"old_log_probs": sampler}

    def loss(x):
        kl = rl.reference_kl_penalty(
            log_probs(x), log_probs(ref_logits), estimator=estimator, reduce="none", **old
        )
        return xp.sum(xp.exp(sampler) * kl)

    return rl.value_and_grad(loss, logits)[1]


def b26(rl, native, logits, ref_logits):
    return expected_kl_gradient(rl, native, logits, ref_logits, "k3_ratio")


def b27(rl, native, token_loss, mask, micro_batches):
    total = rl.loss_denominator(mask)
    parts = [micro_batches[i] for i in range(2)]
    return sum(rl.aggregate(token_loss[rows], mask[rows], denominator=total) for rows in parts)


def b28(rl, native, token_loss, mask, truncated):
    return rl.aggregate(token_loss, mask * (1 - truncated[:, -1:]))


def b35(rl, native, logp, min_q, alpha):
    with pytest.raises(rl.ShapeError):
        rl.sac_actor_loss(logp[:, 0], min_q, alpha=alpha)
    return rl.sac_actor_loss(logp, min_q, alpha=alpha, reduce="none")


def b36(rl, native, q, rewards, next_q, next_logp_per_dim, terminated, truncated, **settings):
    def target(log_probs):
        return rl.twin_q_target(
            rewards, next_q, next_q, terminated=terminated, next_log_probs=log_probs, **settings
        )

    with pytest.raises(rl.ShapeError):
        target(next_logp_per_dim[:, 0])
    return rl.squared_value_loss(q, target(rl.ENGINE.xp.sum(next_logp_per_dim, axis=-1)), scale=1)


def b37(rl, native, pre_tanh, loc, scale):
    return rl.TanhGaussian(loc, rl.ENGINE.xp.log(scale)).log_prob_of_pre_tanh(pre_tanh)


def b38(rl, native, target_action, unit_noise, **settings):
    return rl.td3_target_actions(target_action, unit_noise, **settings)


def tuned(rl, log_probs, target):
    tuner = rl.EntropyTuner(objective="log_alpha")
    tuner.update(log_probs, target)
    return {"target_entropy": target, "grad_log_alpha": tuner.state.first_moment / (1 - 0.9)}


def b39(rl, native, action_shape, logp):
    return tuned(rl, logp, rl.continuous_target_entropy(action_shape.tolist()))


def b40(rl, native, probs, fraction):
    entropy = rl.Categorical(rl.ENGINE.xp.log(probs)).entropy()
    return tuned(rl, -entropy, rl.discrete_target_entropy(4, fraction=fraction))


def b41(rl, native, logp, advantages, mask):
    loss, gradient = rl.value_and_grad(lambda x: rl.ppo_policy_loss(x, x, advantages, mask), logp)
    return {"loss": loss.value, "grad_logp": gradient}


def b42(rl, native, rewards, values, terminated, truncated, gamma):
    def loss(v):
        targets = rl.td_target(rewards, v[:, 1:], terminated=terminated, gamma=gamma)
        return rl.squared_value_loss(v[:, :-1], targets, reduce="sum")

    return rl.value_and_grad(loss, values)[1]


def b32(rl, native, logits, token_ids, top_k):
    drawn, sampler = rl.sample_tokens(logits, native([[0.9]]), top_k=top_k)
    assert drawn.tolist() == token_ids.tolist()
    trainer = rl.linear_log_probs(logits, native(np.eye(4)), token_ids, top_k=top_k)
    assert_same(rl.token_log_probs(logits, token_ids, top_k=top_k), trainer.tolist())
    return rl.ENGINE.xp.exp(trainer - sampler)


def b43(rl, native, log_alpha, grads, reload_after, lr, beta1, beta2, eps):
    assert (log_alpha, beta1, beta2) == (0, 0.9, 0.999)

    def fresh():
        tuner = rl.EntropyTuner(lr, eps=eps, objective="log_alpha")
        return rl.SAC("Pendulum-v1", rl.SACConfig(hidden=(4,), buffer_size=4), tuner=tuner)

    agent, history = fresh(), []
    for step, gradient in enumerate(grads.tolist()):
        if step == reload_after:
            with TemporaryDirectory() as folder:
                agent.save(folder)
                (agent := fresh()).load(folder)
        agent.tuner.update(native([-gradient]), 0.0)
        history.append(float(agent.tuner.state.log_alpha))
    return history


b44 = b43


def b45(rl, native, token_loss, old_logp, sampler_logp, mask, max_weight):
    weights = rl.sampler_weights(old_logp, sampler_logp, mask, high=max_weight).weights
    return rl.policy_loss(old_logp, old_logp, -token_loss, mask, weights=weights).value


def inputs_of(case, native):
    return {k: native(x) if isinstance(x, list) else x for k, x in case["inputs"].items()}


def assert_same(got, expected):
    got, expected = TensorData(got, dtype=float).numpy(), np.array(expected, float)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=5e-6)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["id"] not in ON_RANKS], ids=lambda c: c["id"]
)
@pytest.mark.slow_on("jax")
def test_the_right_value(rl, native, case):
    got = globals()[case["id"].lower()](rl, native, **inputs_of(case, native))
    if isinstance(case["expected"], dict):
        for name, expected in case["expected"].items():
            assert_same(got[name], expected)
    else:
        assert_same(got, case["expected"])


def test_each_kl_estimator_follows_its_documented_gradient(rl, native):
    (case,) = (case for case in CASES if case["id"] == "B26")
    logits, ref_logits = inputs_of(case, native).values()
    forward, backward = case["expected"], case["wrong"]

    def gradient(estimator, **options):
        return expected_kl_gradient(rl, native, logits, ref_logits, estimator, **options)

    np.testing.assert_allclose(TensorData(gradient("k1")), 0, atol=1e-6)
    assert_same(gradient("k2"), forward)
    assert_same(gradient("k3"), backward)
    assert_same(gradient("k3_ratio", sampler_logits=native([0.0, 1.0, 0.5])), forward)
    assert_same(rl.value_and_grad(rl.exact_kl_penalty, logits, ref_logits)[1], forward)
