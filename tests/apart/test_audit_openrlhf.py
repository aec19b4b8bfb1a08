"""The faults that `rlnn audit openrlhf` reports, each on OpenRLHF alone."""

import math
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from confirming import Confirmations

confirms = Confirmations()

# Its packages import DeepSpeed, Ray and vLLM, which its maths never calls.
for name in ("deepspeed", "ray", "transformers", "openrlhf.trainer.ray.launcher"):
    sys.modules[name] = mock.Mock()
for name in ("models", "utils", "trainer", "trainer.ppo_utils"):
    package = sys.modules[f"openrlhf.{name}"] = ModuleType(name)
    package.__path__ = [str(Path(find_spec("openrlhf").origin).parent / name.replace(".", "/"))]
loss, utils = import_module("openrlhf.models.loss"), import_module("openrlhf.models.utils")
experiences = import_module("openrlhf.trainer.ppo_utils.experience_maker")


@confirms(["aggregate_loss/*", "PolicyLoss/*", "ValueLoss/*"], "NaN or inf for an empty mask")
def test_every_loss_is_nan_on_an_empty_mask():
    x, nothing = torch.ones(2, 3), torch.zeros(2, 3)
    for by_token in (True, False):
        assert loss.aggregate_loss(x, nothing, by_token).isnan()
    for kind in ("ppo", "gspo"):
        assert loss.PolicyLoss(policy_loss_type=kind)(-x, -x, x, nothing)[0].isnan()
    for clip in (None, 0.2):
        assert loss.ValueLoss(clip)(x, x, x, nothing).isnan()


@confirms("log_probs_from_logits", "writes to an input")
def test_a_temperature_overwrites_the_logits():
    logits = torch.tensor([[[1.0, 2.0]]])
    utils.log_probs_from_logits(logits, torch.tensor([[0]]), temperature=0.5)
    assert logits.tolist() == [[[2.0, 4.0]]]


@confirms("compute_entropy", "NaN or inf for a logit of −inf")
def test_a_ruled_out_token_makes_the_entropy_nan():
    with torch.compiler.set_stance("force_eager"):
        assert utils.compute_entropy(torch.tensor([[0.0, 0.0, -math.inf]])).isnan()


@confirms("RemoteExperienceMaker/group_norm", "(a constant group) is wrong")
def test_three_equal_rewards_each_get_an_advantage_of_60():
    args = SimpleNamespace(
        algo=SimpleNamespace(
            advantage=SimpleNamespace(estimator="group_norm", gamma=1.0, no_std_norm=False)
        ),
        rollout=SimpleNamespace(n_samples_per_prompt=3),
        reward=SimpleNamespace(clip_range=None),
    )
    no_kl, strategy = SimpleNamespace(value=0.0), SimpleNamespace(args=args)
    maker = experiences.RemoteExperienceMaker(None, None, None, None, no_kl, strategy, None)
    batch = experiences.Experience(
        rewards=torch.full((6,), 0.9),
        index=list(range(6)),
        kl=torch.zeros(6, 1),
        action_mask=torch.ones(6, 1, dtype=torch.bool),
    )
    maker.compute_advantages_and_returns([batch])
    assert batch.advantages.flatten().tolist() == pytest.approx([59.6] * 6, abs=0.1)


def test_every_failure_is_confirmed():
    confirms.cover_the_audit()
