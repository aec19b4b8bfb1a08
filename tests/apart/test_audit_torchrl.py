"""The faults that `rlnn audit torchrl` reports, each on TorchRL alone."""

import math
from types import SimpleNamespace

import pytest
import torch
from confirming import Confirmations
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.llm.grpo import CISPOLoss, GRPOLoss
from torchrl.objectives.value import functional

confirms = Confirmations()


@confirms(["vec_*", "reward2go"], "raises IndexError")
def test_the_vectorised_estimators_raise_when_gamma_or_lambda_is_0():
    x, never = torch.ones(1, 3, 1), torch.zeros(1, 3, 1, dtype=torch.bool)
    functional.generalized_advantage_estimate(0.99, 0.0, x, x, x, never)
    with pytest.raises(IndexError):
        functional.vec_generalized_advantage_estimate(0.99, 0.0, x, x, x, never)
    with pytest.raises(IndexError):
        functional.vec_td_lambda_return_estimate(0.99, 0.0, x, x, never)
    with pytest.raises(IndexError):
        functional.reward2go(x, never, 0.0)


@confirms("ClipPPOLoss", "NaN or inf for a clip_eps of 1 or more")
@confirms("ClipPPOLoss", "the gradient for log_probs is wrong")
def test_a_clip_above_1_is_refused_as_a_pair_and_gives_nan_as_a_number():
    network = TensorDictModule(torch.nn.Linear(1, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        network,
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(torch.nn.Linear(1, 1), ["observation"])
    ones = torch.ones(4, 1)
    torch.manual_seed(0)
    with torch.no_grad():
        batch = actor(TensorDict(observation=ones, advantage=ones, value_target=ones, batch_size=4))
    assert ClipPPOLoss(actor, critic, clip_epsilon=0.9)(batch)["loss_objective"].isfinite()
    assert ClipPPOLoss(actor, critic, clip_epsilon=2.0)(batch)["loss_objective"].isnan()
    for clip, learns in ((0.9, True), (2.0, False)):
        loss = ClipPPOLoss(actor, critic, clip_epsilon=clip)(batch)["loss_objective"]
        assert torch.autograd.grad(loss, network.module.bias)[0].nan_to_num().any() == learns
    with pytest.raises(ValueError, match="must be < 1"):
        ClipPPOLoss(actor, critic, clip_epsilon=(2.0, 2.0))


def language_loss(kind, log_probs, mask, **settings):
    """The old and the reference log-probs are all −1, and the advantages all 1."""
    actor = TensorDictModule(torch.nn.Identity(), ["observation"], ["action"])
    actor.get_dist = lambda *_, **__: SimpleNamespace(log_prob=lambda _: log_probs, mask=mask)
    loss = kind(actor, entropy_bonus=False, **settings)
    keys, ones = loss.tensor_keys, torch.ones(mask.shape)
    batch = {keys.action: ones.long(), keys.advantage: ones[..., None]}
    return loss(TensorDict({**batch, keys.sample_log_prob: -ones, keys.ref_log_probs: -ones}, [1]))


@confirms("GRPOLoss/kl_to_ref", "kl is wrong")
def test_padding_dilutes_the_kl_penalty_and_not_the_objective():
    short, padded = (
        language_loss(GRPOLoss, torch.full((1, n), -2.0), torch.eye(1, n) > 0, kl_to_ref_coeff=1.0)
        for n in (1, 10)
    )
    assert padded.loss_objective.item() == short.loss_objective.item()
    assert short.loss_kl_to_ref.item() == pytest.approx(math.e - 2)
    assert padded.loss_kl_to_ref.item() == pytest.approx((math.e - 2) / 10)


@confirms("CISPOLoss", "loss is wrong")
def test_cispo_gives_a_clipped_token_no_gradient():
    """CISPO's loss is −stop_gradient(clip(ratio)) · A · log π, so each token should get one."""
    log_probs = torch.tensor([[-1.0, -0.5, -1.5]], requires_grad=True)
    language_loss(
        CISPOLoss, log_probs, torch.ones(1, 3, dtype=torch.bool)
    ).loss_objective.backward()
    assert log_probs.grad[0].tolist() == pytest.approx([-1 / 3, 0.0, 0.0])


def test_every_failure_is_confirmed():
    confirms.cover_the_audit()
