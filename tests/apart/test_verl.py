"""Run by `make test-verl`, in an environment that has verl."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.workers.config import ActorConfig

import rlnn_torch as rl
from rlnn_torch.integrations.verl import register_estimator, register_policy_loss

MODES = ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum"]
WHOLE = {"dp_size": 2, "batch_num_tokens": 300, "global_batch_size": 40, "loss_scale_factor": 9}
ROWS, LENGTH = 13, 7
UIDS = np.array([f"prompt {n % 4 if n else 'alone'}" for n in range(ROWS)], object)


def random(*shape, seed):
    return torch.randn(shape or (ROWS, LENGTH), generator=torch.Generator().manual_seed(seed))


MASK = torch.arange(LENGTH) <= torch.arange(ROWS)[:, None] % LENGTH


def advantages(name, rewards, mask=MASK, **settings):
    tensors = {"token_level_rewards": rewards.clone(), "response_mask": mask.long()}
    tensors["reward_baselines"] = random(ROWS, seed=1)
    config = AlgoConfig(gamma=0.9, **settings)
    data = DataProto.from_dict(tensors, {"uid": UIDS})
    return compute_advantage(data, name, config=config, **settings).batch


def actor(whole):
    clips = {"clip_ratio_low": 0.1, "clip_ratio_high": 0.3, "clip_ratio_c": 1.5}
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **clips)
    config.global_batch_info.update(whole)
    return config


def loss(name, mode, whole, weights=None):
    log_probs = (random(seed=2) / 3 - 1).requires_grad_()
    value, metrics = core_algos.get_policy_loss_fn(name)(
        old_log_prob=random(seed=3) / 3 - 1,
        log_prob=log_probs,
        advantages=random(ROWS, 1, seed=4) * MASK,
        response_mask=MASK,
        loss_agg_mode=mode,
        config=actor(whole),
        rollout_is_weights=weights,
    )
    value += log_probs.mean()  # In place, as verl adds its KL term.
    return value.detach(), torch.autograd.grad(value, log_probs)[0], metrics["actor/ppo_kl"]


@pytest.mark.parametrize("first", ["verl", "rlnn_torch.integrations.verl"])
def test_verl_finds_the_plugin_by_itself(first, tmp_path):
    page = Path(__file__).parents[2].joinpath("docs/embedding.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"## verl\n.*?```py\n(.*?)```", page, re.DOTALL)[1])
    script = f"import {first}; from verl.trainer.ppo import core_algos as x; "
    script += "x.get_adv_estimator_fn('rlnn_grpo'), x.get_policy_loss_fn('rlnn_vanilla')"
    script += ", x.get_policy_loss_fn('wide')"
    variables = {**os.environ, "VERL_USE_EXTERNAL_MODULES": "mine"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=variables)


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize(
    "name", ["grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "remax"]
)
def test_estimators_match_verls(name, scaled):
    ours, theirs = (
        advantages(each, random(seed=0) * MASK, norm_adv_by_std_in_grpo=scaled)
        for each in (f"rlnn_{name}", name)
    )
    for key in ("advantages", "returns"):
        torch.testing.assert_close(ours[key], theirs[key], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_plus_plus_baseline"])
def test_a_reward_counts_though_its_token_or_its_row_was_rejected(name):
    kept = MASK & (random(seed=6) > -0.5)
    assert not kept.any(dim=1).all()
    ours, theirs = (advantages(x, random(seed=0) * MASK, kept) for x in (f"rlnn_{name}", name))
    torch.testing.assert_close(ours["advantages"], theirs["advantages"], atol=1e-5, rtol=1e-5)


def test_a_constant_group_gets_zero_where_verl_magnifies_its_rounding():
    worst = {}
    for name in ("grpo", "rlnn_grpo"):
        rewards = [torch.eye(LENGTH)[:1].expand(ROWS, -1) * x for x in (0.1, 0.7, 0.9, 3.3, 7.7)]
        worst[name] = max(advantages(name, x)["advantages"][1:].abs().max() for x in rewards)
    assert worst["rlnn_grpo"] == 0 < worst["grpo"] - 0.01


@pytest.mark.parametrize("whole", [{}, WHOLE])
@pytest.mark.parametrize("mode", [*MODES, "seq-mean-token-sum-norm"])
@pytest.mark.parametrize("name", ["vanilla", "gspo", "cispo", "sapo"])
def test_losses_match_verls(name, mode, whole):
    weights = random(seed=5).abs() if whole else None
    ours, theirs = (loss(each, mode, whole, weights) for each in (f"rlnn_{name}", name))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def test_geo_mean_matches_on_a_whole_batch():
    ours, theirs = (loss(name, MODES[0], {}) for name in ("rlnn_geo_mean", "geo_mean"))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def test_your_own_blocks_are_registered_or_refused():
    register_policy_loss("mine", rl.ClippedPolicyLoss(0.1, clip_eps_high=0.3, dual_clip=1.5))
    torch.testing.assert_close(loss("mine", MODES[2], WHOLE), loss("vanilla", MODES[2], WHOLE))
    register_estimator("mine", rl.GroupAdvantage(**rl.preset("verl")["group_advantages"]))
    ours, theirs = (advantages(x, random(seed=0) * MASK)["advantages"] for x in ("mine", "grpo"))
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(rl.ArgumentValueError, match="needs values, which verl cannot give"):
        register_estimator("critic", rl.TokenGAE())
    with pytest.raises(rl.ArgumentValueError, match="verl already has 'vanilla'"):
        register_policy_loss("vanilla", rl.ClippedPolicyLoss())
