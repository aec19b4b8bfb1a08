"""Environments whose arrays are a backend's own: functional ones on JAX, and batches on Torch."""

from importlib import import_module

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from small_learners import gap, make
from toy_envs import Countdown

import rlnn_jax
import rlnn_torch
from rlnn_core import DivergedError
from rlnn_jax.functional_envs import FunctionalEnvs


class Walk:
    """Reaching 2 ends an episode, and so does a limit of 3 steps."""

    observation_space = Box(0, 3, (2,))
    action_space = Discrete(2)
    traces = 0

    def reset(self, key):
        return jnp.zeros(2), {"place": 0, "time": 0}

    def step(self, key, state, action):
        self.traces += 1
        place, time = state["place"] + action, state["time"] + 1
        reward = action + 0.1 * jax.random.uniform(key)
        observation = jnp.array([place, time], float)
        return observation, {"place": place, "time": time}, reward, place == 2, time == 3


def test_a_functional_environment_is_compiled_with_the_policy():
    agent = make(rlnn_jax, "PPO", env := Walk())
    rollout = agent.collect()
    place, time = np.moveaxis(rollout.next_observations, -1, 0)
    assert np.array_equal(rollout.terminated, place == 2)
    assert np.array_equal(rollout.truncated, time == 3)
    assert (rollout.truncated & ~rollout.terminated).any()
    ended = (rollout.terminated | rollout.truncated)[:, :-1, None]
    following = np.where(ended, 0, rollout.next_observations[:, :-1])
    assert np.array_equal(rollout.observations[:, 1:], following)
    assert len(np.unique(rollout.rewards)) == rollout.rewards.size
    agent.collect()
    assert env.traces == 1


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"network": "gru"}])
def test_the_compiled_rollout_trains_as_single_steps_do(settings):
    records = {x: [] for x in ("jax", "torch", "mlx")}
    compiled, *stepped = (
        make(import_module(f"rlnn_{x}"), "PPO", Walk(), settings=settings).learn(
            96, callbacks=[lambda _, record, own=own: own.extend(record["episode_returns"])]
        )
        for x, own in records.items()
    )
    assert max(gap(compiled, other) for other in stepped) < 2e-4
    assert records["jax"] == pytest.approx(records["torch"], abs=1e-5)
    assert compiled.evaluate() == pytest.approx(stepped[0].evaluate())


class OnDevice(gym.vector.VectorEnv):
    """Copies of `Countdown` that take and give only tensors."""

    num_envs = 2
    single_observation_space = Countdown.observation_space
    single_action_space = Countdown.action_space

    def __init__(self, mode, poison=None):
        self.env = SyncVectorEnv([lambda: Countdown(poison)] * 2, autoreset_mode=mode)
        self.metadata = {"autoreset_mode": mode}

    def reset(self, **options):
        return torch.asarray(self.env.reset(**options)[0]), {}

    def step(self, actions):
        *results, info = self.env.step(np.array(actions.tolist()))
        finals = [np.zeros(1, "f") if x is None else x for x in info.get("final_obs", [None] * 2)]
        return *map(torch.asarray, results), {"final_obs": torch.asarray(np.stack(finals))}


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize("settings", [{}, {"network": "gru"}])
def test_tensors_stay_tensors_and_train_as_numpy_does(mode, settings, monkeypatch):
    plain = SyncVectorEnv([Countdown] * 2, autoreset_mode=mode)
    native, host = (make(rlnn_torch, "PPO", x, settings=settings) for x in (OnDevice(mode), plain))
    assert gap(native.learn(64), host.learn(64)) < 1e-5
    assert native.evaluate(episodes=3) == 6
    native.step()
    fetched, fetch = [], type(native.engine).to_numpy
    monkeypatch.setattr(
        type(native.engine), "to_numpy", lambda self, x: fetched.append(x.shape) or fetch(self, x)
    )
    native._collect(50)
    assert 0 < len(fetched) < 10, "a rollout comes to the host once, and not at each step"


def test_the_normaliser_takes_in_what_stayed_on_the_device():
    settings = {"normalize_observations": True}
    agent = make(rlnn_torch, "PPO", OnDevice(AutoresetMode.NEXT_STEP), settings=settings)
    agent.collect(length=8), agent.collect(length=4)
    seen = agent._collector.normalizer
    assert (seen.count, seen.mean, seen.variance) == (18, pytest.approx(1), pytest.approx(2 / 3))


@pytest.mark.parametrize("what", ["reward", "observation"])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_nan_on_the_device_is_named(name, what):
    with pytest.raises(DivergedError, match=f"non-finite {what}"):
        make(rlnn_torch, name, OnDevice(AutoresetMode.SAME_STEP, what)).learn(32)


def test_a_reset_keeps_its_own_dtype_and_shape():
    class Loose(Walk):
        def reset(self, key):
            return jnp.full(2, 0.5), jnp.zeros(1)

        def step(self, key, state, action):
            return jnp.ones(2, int), state[0] + 1, 1.0, state[0] == 1, False

    envs = FunctionalEnvs(Loose(), 2)
    envs.reset(seed=0)
    assert [envs.step(np.zeros(2, int))[0][0, 0] for _ in range(3)] == [1, 0.5, 1]
