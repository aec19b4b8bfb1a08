"""The faults that `rlnn audit verl` reports, each on verl alone."""

import math

import numpy as np
import pytest
import torch
from confirming import Confirmations
from verl.trainer.ppo import core_algos
from verl.utils import torch_functional
from verl.workers.config import ActorConfig

confirms = Confirmations()
EMPTY = "NaN or inf for an empty mask"
ONES, NOTHING = torch.ones(2, 3), torch.zeros(2, 3)


@confirms(["adv_estimator/grpo", "adv_estimator/grpo_vectorized"], "(a constant group) is wrong")
@pytest.mark.parametrize("name", ["grpo", "grpo_vectorized"])
def test_eight_rewards_of_07_each_get_an_advantage(name):
    rewards, uids = torch.full((8, 1), 0.7), np.array(["a prompt"] * 8, dtype=object)
    advantages, _ = core_algos.get_adv_estimator_fn(name)(rewards, torch.ones(8, 1), uids)
    assert advantages.abs().flatten().tolist() == pytest.approx([0.056] * 8, abs=1e-3)


@confirms(["agg_loss/token-mean", "agg_loss/seq-mean-*", "compute_value_loss"], EMPTY)
def test_a_mean_is_nan_on_an_empty_mask():
    for mode in ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum"):
        assert core_algos.agg_loss(ONES, NOTHING, mode).isnan()
    assert core_algos.compute_value_loss(ONES, ONES, ONES, NOTHING, 0.5)[0].isnan()


LOSSES = ["vanilla", "gspo", "sapo", "cispo", "gpg"]


@confirms([f"policy_loss/{name}" for name in LOSSES], EMPTY)
@pytest.mark.parametrize("name", LOSSES)
def test_a_policy_loss_is_nan_on_an_empty_mask(name):
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True)
    loss, _ = core_algos.get_policy_loss_fn(name)(-ONES, -ONES, ONES, NOTHING, config=config)
    assert loss.isnan()


@confirms("entropy_from_logits*", "NaN or inf for a logit of −inf")
def test_a_ruled_out_token_makes_the_entropy_nan():
    logits = torch.tensor([[0.0, 0.0, -math.inf]])
    assert torch_functional.entropy_from_logits(logits).isnan()
    assert torch_functional.entropy_from_logits_with_chunking(logits).isnan()


def test_every_failure_is_confirmed():
    confirms.cover_the_audit()
