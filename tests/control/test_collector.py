import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from stepping import stay, stepper
from toy_envs import Countdown

from rlnn_core import DivergedError, EnvError
from rlnn_core.control.envs import evaluation
from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.making import EnvMaker
from rlnn_core.control.envs.observations import ObservationEncoder
from rlnn_core.control.experience.collector import Collector


def make_vector_env(source, copies):
    return EnvMaker(source).vector(copies)


def score(source, episodes):
    copies = stepper(make_vector_env(source, min(episodes, evaluation.COPIES)))
    return evaluation.mean_return(copies, lambda rows, starts: stay(rows)[0], episodes, seed=0)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_reset_mode_gives_the_same_transitions(mode):
    collector = Collector(
        stepper(SyncVectorEnv([Countdown] * 2, autoreset_mode=mode, copy=False)), 0
    )
    rollout = collector.collect(stay, 8)
    real = slice(None) if rollout.mask is None else rollout.mask[0]
    observations, _, rewards, successors, terminated, truncated = (
        field[0][real][:6].ravel().tolist() for field in rollout[:6]
    )
    assert observations == [0, 1, 2, 0, 1, 2]
    assert successors == rewards == [1, 2, 3, 1, 2, 3]
    assert (terminated, truncated) == ([0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1])
    assert collector.take_episode_returns() == [6.0] * 4
    assert collector.take_episode_returns() == []


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_nan_from_the_environment_names_its_step(what):
    collector = Collector(stepper(make_vector_env(lambda: Countdown(what), 2)), 0)
    with pytest.raises(DivergedError, match=f"non-finite {what} at step 4"):
        collector.collect(stay, 3)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_normaliser_sees_each_acted_on_observation_once(mode):
    envs = SyncVectorEnv([Countdown], autoreset_mode=mode)
    collector = Collector(stepper(envs), 0, normalize=True)
    collector.collect(stay, 7 if mode is AutoresetMode.NEXT_STEP else 6)
    seen = collector.normalizer
    assert (seen.count, seen.mean, seen.variance) == (6, pytest.approx(1), pytest.approx(2 / 3))


def test_spaces_that_start_anywhere():
    assert ObservationEncoder(Discrete(3, start=-1))(np.array([1])).tolist() == [[0, 0, 1]]
    assert ActionDecoder(Discrete(3, start=-1))(np.array([0])).tolist() == [-1]


def test_images_are_scaled_and_actions_clipped():
    image = np.full((1, 2, 2), 255, np.uint8)
    assert ObservationEncoder(Box(0, 255, (2, 2), np.uint8))(image).tolist() == [[1] * 4]
    assert ActionDecoder(Box(0, 4, (2, 1), int))(np.array([[-0.2, 9]])).tolist() == [[[2], [4]]]
    half_open = Box(np.array([10, -np.inf], "f"), np.array([np.inf, np.inf], "f"))
    assert ActionDecoder(half_open)(np.array([[0.5, -7]])).tolist() == [[10.5, -7]]


def test_a_vector_environment_keeps_its_reset_mode_when_metadata_is_shared():
    first = SyncVectorEnv([Countdown], autoreset_mode=AutoresetMode.SAME_STEP)
    second = SyncVectorEnv([Countdown], autoreset_mode=AutoresetMode.NEXT_STEP)
    first.metadata = second.metadata  # As Gymnasium 1.2 leaves them.
    assert stepper(gym.vector.VectorWrapper(first)).mode is AutoresetMode.SAME_STEP


def test_evaluation_counts_each_episode_once():
    assert score(Countdown, 23) == 6


def test_evaluation_ends_without_a_time_limit(monkeypatch):
    monkeypatch.setattr(evaluation, "_UNLIMITED_EPISODE_STEPS", 7)
    with pytest.warns(UserWarning, match="no time limit"):
        assert score("CliffWalking-v1", 2) == -7


def test_evaluation_honours_a_wrapped_time_limit(monkeypatch):
    monkeypatch.setattr(evaluation, "_UNLIMITED_EPISODE_STEPS", 1)
    assert score(lambda: TimeLimit(Countdown(), 2), 1) == 3


@pytest.mark.parametrize("wrong", [lambda x: x.reshape(2, 2), lambda x: x + 1j])
def test_an_observation_outside_its_space_is_refused(wrong):
    def make():
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(env, wrong, env.observation_space)

    with pytest.raises(EnvError, match="but its space is Box"):
        make_vector_env(make, 2).reset(seed=0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x, reward: (None, reward, True), "but its space is Box"),
        (lambda x, reward: (x[:2], reward, True), r"of shape \(2,\)"),
        (lambda x, reward: (x[:2], reward, False), "mixed shapes"),
        (lambda x, reward: (x, [reward] * 2, False), "reward must be one number"),
    ],
)
def test_one_copys_malformed_step_is_refused(wrong, message):
    envs = make_vector_env("CartPole-v1", 2)
    first = envs.reset(seed=0)[0][0]
    envs.envs[0].step = lambda _: (*wrong(first, 1.0), False, {})
    with pytest.raises(EnvError, match=message):
        envs.step([0, 0])
