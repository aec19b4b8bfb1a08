"""Environments small enough to reason about by hand."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Countdown(gym.Env):
    """Observes and pays the step count. Episodes end at step 3, by termination and time in turn."""

    observation_space = Box(0, 9, (1,))
    action_space = Discrete(2)

    def __init__(self, poison=None):
        self.poison, self.episodes = poison, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.episodes = 0, self.episodes + 1
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.t += 1
        result = {"observation": np.full(1, self.t, "f"), "reward": float(self.t)}
        if self.poison and self.t == 2:
            result[self.poison] *= np.nan
        end, odd = self.t == 3, self.episodes % 2 == 1
        return result["observation"], result["reward"], end and odd, end and not odd, {}


class Bandit(gym.Env):
    """One step, paid by `pay(observation, action)`. Refuses an action outside its space."""

    def __init__(self, observation_space, action_space, pay=lambda observation, action: 0.0):
        self.observation_space, self.action_space, self.pay = observation_space, action_space, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, self.pay(self.observation, action), True, False, {}


gym.register("NanReward-v0", lambda: Countdown("reward"), disable_env_checker=True)


class SpoilsLate(Countdown):
    """Pays NaN from its 100th step on, which an evaluation's fresh copy never reaches."""

    total = 0

    def step(self, action):
        self.total += 1
        observation, reward, *rest = super().step(action)
        return observation, np.nan if self.total >= 100 else reward, *rest


gym.register("SpoilsLate-v0", SpoilsLate, disable_env_checker=True)


class BrightSide(gym.Env):
    """One step, which pays for naming the brighter half of an image."""

    action_space = Discrete(2)

    def __init__(self, shape=(8, 8, 1)):
        self.observation_space = Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.image = self.np_random.integers(0, 100, self.observation_space.shape, np.uint8)
        self.image[:, 4 * self.side : 4 * self.side + 4] += 150
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.side), True, False, {}


class Scripted(gym.Env):
    """Plays out a list of (reward, terminated)."""

    observation_space = action_space = Discrete(1)

    def __init__(self, script):
        self.script = iter(script)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, *next(self.script), False, {}


class Forbidding(gym.Env):
    """Five steps, each with its own legal choices. The higher a choice, the more it pays."""

    action_space = Discrete(4)

    def __init__(self, source="info", stuck_at=None):
        self.source, self.stuck_at = source, stuck_at
        self.observation_space = Box(0, 5, (1,))
        if source == "observation":
            self.observation_space = Dict(time=Box(0, 5, (1,)), action_mask=Box(0, 1, (4,), "b"))
        if source == "method":
            self.action_masks = lambda: self.legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._shown()

    def step(self, action):
        assert self.legal[action], (action, self.legal)
        self.t += 1
        observation, info = self._shown()
        return observation, float(action), self.t == 5, False, info

    def _shown(self):
        self.legal = self.np_random.permutation(np.array([1, 1, 0, 0], "b"))
        self.legal *= self.t not in (5, self.stuck_at)
        time = np.full(1, self.t, "f")
        if self.source == "observation":
            return {"time": time, "action_mask": self.legal}, {}
        return time, {"action_mask": self.legal} if self.source == "info" else {}


class Recall(gym.Env):
    """Shows a cue, then two blanks, and pays for naming the cue at the end."""

    observation_space = Discrete(3)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return 2, float(self.t == 3 and action == self.cue), self.t == 3, False, {}
