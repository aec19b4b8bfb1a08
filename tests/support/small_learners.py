"""Each learner at a size that trains in a moment, and the batches to train it on."""

from dataclasses import replace

import numpy as np

import rlnn_core
import rlnn_torch

_REPLAY = {"hidden": (16,), "batch_size": 16, "learning_starts": 32, "buffer_size": 500}
CONFIGS = {
    "PPO": rlnn_core.PPOConfig(num_envs=2, rollout_steps=16, minibatch_size=16, hidden=(16,)),
    "SAC": rlnn_core.SACConfig(**_REPLAY),
    "TD3": rlnn_core.TD3Config(**_REPLAY),
    "DQN": rlnn_core.DQNConfig(**_REPLAY, target_update_every=3, exploration_steps=60),
}
ENVS = {"PPO": "CartPole-v1", "SAC": "Pendulum-v1", "TD3": "Pendulum-v1", "DQN": "CartPole-v1"}


def make(rl, name, env=None, *, settings=None, **options):
    config = replace(CONFIGS[name], **settings or {})
    return getattr(rl, name)(env or ENVS[name], config, **options)


def fixed_batches(name, config, count):
    source = getattr(rlnn_torch, name)(ENVS[name], config, seed=9)
    if name == "PPO":
        return [source.collect() for _ in range(count)]
    source.remember(source.collect(length=400))
    return [source.sample() for _ in range(count)]


def gap(first, second):
    """The largest difference between two learners' weights."""
    ours, theirs = first.weights(), second.weights()
    assert ours.keys() == theirs.keys()
    same_shapes = all(ours[name].shape == theirs[name].shape for name in ours)
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours) if same_shapes else np.inf
