"""An OpenEnv environment as a text environment. It needs `pip install openenv`.

    rlnn train grpo environment_factory=examples/openenv_text.py:guessing_game ...

`AsText` takes an environment in this process, or a client such as `MyEnv(base_url=URL).sync()`.
"""

import random
import re

from openenv.core.env_server import Action, Environment, Observation, State


class AsText:
    """OpenEnv's actions and observations are typed, so each needs a function to or from text."""

    def __init__(self, env, to_action, to_text):
        self._env, self._to_action, self._to_text = env, to_action, to_text

    def reset(self, seed):
        return self._text(self._env.reset(seed=seed))

    def step(self, text):
        result = self._env.step(self._to_action(text))  # If that raises, the model is told why.
        return self._text(result), result.reward, result.done

    def close(self):
        self._env.close()

    def _text(self, result):
        return self._to_text(getattr(result, "observation", result))  # A client wraps it.


class Guess(Action):
    number: int


class Hint(Observation):
    message: str


class GuessingGame(Environment):
    def reset(self, seed=None, episode_id=None, **options):
        self._secret, self._steps = random.Random(seed).randint(1, 9), 0
        return Hint(message="Guess my number, from 1 to 9.")

    def step(self, action, timeout_s=None, **options):
        self._steps += 1
        if action.number == self._secret:
            return Hint(message="Right.", reward=1 / self._steps, done=True)
        return Hint(message="Higher." if action.number < self._secret else "Lower.")

    @property
    def state(self):
        return State(step_count=self._steps)


def as_guess(text):
    if not (numbers := re.findall(r"\d+", text)):
        raise ValueError("answer with a number")
    return Guess(number=int(numbers[-1]))


def guessing_game():
    return AsText(GuessingGame(), as_guess, lambda hint: hint.message)
