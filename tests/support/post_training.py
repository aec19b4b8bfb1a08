"""Small learners of SFT, preferences and distillation, and rows for them."""

from dataclasses import fields
from pathlib import Path

import numpy as np

QUICK = {"batch_size": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
QUICK |= {"max_grad_norm": 1e3}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def word(n):
    return "abc"[: n % 4] * (1 + n % 3) + str(n)


CHATS = [
    {
        "messages": [
            user(word(n)),
            assistant("7" * (1 + n % 4)),
            *[user("a"), assistant("77")] * (n % 2),
        ]
    }
    for n in range(12)
]
COMPLETIONS = [
    {"prompt": [user(word(n))], "completion": [assistant(word(n + 5))]} for n in range(12)
]
PAIRS = [
    {
        "prompt": [user(word(n))],
        "chosen": [assistant(word(n + 1) + "77")],
        "rejected": [assistant(word(3 * n) + "1")],
    }
    for n in range(12)
]
PROMPTS = [{"prompt": word(n)} for n in range(12)]
DATA = {"SFT": CHATS, "DPO": PAIRS, "RewardModel": PAIRS, "Distill": PROMPTS}


def learner(rl, name, folder, settings=None, **parts):
    kind = getattr(rl, f"{name}Config")
    usual = {**QUICK, "max_new_tokens": 4, "model_name": str(folder)}
    usual = {k: x for k, x in usual.items() if k in {x.name for x in fields(kind)}}
    data = parts.pop("data", DATA[name])
    return getattr(rl, name)(
        kind(**usual | (settings or {})), **{"eval_data": data, **parts}, data=data
    )


def gradient(agent):
    """Of its first update, which Adam's first moments hold a tenth of."""
    prefix = "actor.adam.m."
    return {
        k.removeprefix(prefix): 10 * x for k, x in agent._state().items() if k.startswith(prefix)
    }


def gap(first, second):
    assert first.keys() == second.keys()
    return max(np.abs(first[name] - second[name]).max() for name in first)


def template(name):
    """One of the published templates that TRL keeps copies of."""
    from importlib.util import find_spec

    return str(Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja")
