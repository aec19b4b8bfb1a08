"""The fault that `rlnn audit tianshou` reports, on Tianshou alone."""

import gymnasium
import pytest
import torch
from confirming import Confirmations
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, ReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

confirms = Confirmations()


@confirms("PPO/advantage_normalization", "NaN or inf for a lone value")
@pytest.mark.parametrize(("steps", "spoilt"), [(2, False), (1, True)])
def test_an_update_on_one_step_makes_the_weights_nan(steps, spoilt):
    env, trunk = gymnasium.make("CartPole-v1"), Net(state_shape=4, hidden_sizes=[4])
    actor = DiscreteActor(preprocess_net=trunk, action_shape=2, softmax_output=False)
    policy = DiscreteActorPolicy(actor=actor, action_space=env.action_space)
    critic = DiscreteCritic(preprocess_net=trunk)
    ppo, buffer = PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory()), ReplayBuffer(8)
    Collector(ppo, env, buffer).collect(n_step=steps, reset_before_collect=True)
    with policy_within_training_step(policy):
        ppo.update(buffer, batch_size=64, repeat=1)
    assert any(torch.isnan(x).any() for x in actor.parameters()) == spoilt


def test_every_failure_is_confirmed():
    confirms.cover_the_audit()
