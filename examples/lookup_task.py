"""A task that cannot be solved without its tool: each locker's code is drawn afresh."""

import random
import re

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jo", "Kim", "Lev"]
QUESTIONS = [
    "I am {other}. What is the code of {owner}'s locker?",
    "{owner} here, and I forgot my code. {other} does not know it.",
    "Not {other}'s locker, but {owner}'s. Which code opens it?",
    "{owner} sent {other} to fetch a bag from her locker. Tell {other} the code.",
]


class Lockers:
    """Its public method is the model's tool. `reset` writes the question."""

    def reset(self, seed):
        rng = random.Random(seed)
        self._codes = {name: str(rng.randrange(1000, 10000)) for name in NAMES}
        owner, other = rng.sample(NAMES, 2)
        self.code = self._codes[owner]
        return rng.choice(QUESTIONS).format(owner=owner, other=other)

    def look_up(self, name: str) -> str:
        """Gives a locker's code.

        Args:
            name: Its owner.
        """
        return self._codes[name]


def says_the_code(completions, environments, **_):
    """1 if the last turn is an answer that holds the right code, and no other."""
    said = [
        re.findall(r"\d+", x[-1]["content"]) if "tool_calls" not in x[-1] else []
        for x in completions
    ]
    return [float(set(x) == {lockers.code}) for x, lockers in zip(said, environments, strict=True)]
