"""The built-in task: a fact, a change of topic, and a question that only the memory can answer."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from rlnn_core.config.mrl import MRLConfig, MRLStage

NAME = "the recall task"
_THINGS = "bag bike boat book car coat cup door hat kite lamp pen ring shoe sofa tent".split()  # noqa: SIM905
_COLOURS = ("red", "green", "blue", "yellow", "black", "white", "pink", "brown")
_SMALL_TALK = {"weather": "sunny", "traffic": "busy", "dinner": "soup", "plans": "none"}
_TIMES = ("today", "tonight", "tomorrow", "lately")

_LEARNING: dict[str, Any] = {"update_epochs": 2, "critic_lr": 1e-3}
# With a smaller entropy bonus, some colours stop being tried before they have been learnt.
STAGES = (
    MRLStage(
        data="recall:near",
        eval_data="recall:near-held-out",
        epochs=60,
        entropy_coef=0.22,
        lr=2e-3,
        **_LEARNING,
    ),
    MRLStage(
        data="recall:far",
        eval_data="recall:far-held-out",
        steps=2,
        strategy="long_range",
        epochs=30,
        entropy_coef=0.1,
        lr=7e-4,
        gradient_writes=2,  # With 1, the small talk alone shapes how the fact is written.
        **_LEARNING,
    ),
)


def stages(config: MRLConfig) -> list[MRLStage]:
    """`STAGES`, less their own value of any shared setting that the user has changed."""
    shared = {x.name for x in fields(MRLStage)} & {x.name for x in fields(MRLConfig)} - {"steps"}
    usual = MRLConfig()
    changed: Any = {name: None for name in shared if getattr(config, name) != getattr(usual, name)}
    return [replace(stage, **changed) for stage in STAGES]


def datasets() -> dict[str, list[dict[str, Any]]]:
    """Each thing has one colour that training never gives it, and every colour is as common."""
    sets: dict[str, list[dict[str, Any]]] = {}
    for held_out, suffix, repeats in ((False, "", 4), (True, "-held-out", len(_SMALL_TALK) * 2)):
        far = list(_conversations(held_out, repeats))
        sets[f"recall:far{suffix}"] = far
        sets[f"recall:near{suffix}"] = [{**x, "interactions": x["interactions"][1:]} for x in far]
    return sets


def _conversations(held_out: bool, repeats: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    asides = [(f"{topic} {time}", said) for topic, said in _SMALL_TALK.items() for time in _TIMES]
    for index, thing in enumerate(_THINGS):
        kept_back = _COLOURS[index % len(_COLOURS)]
        for colour in (x for x in _COLOURS if (x == kept_back) == held_out):
            for aside in rng.permutation(len(asides))[:repeats]:
                later = (asides[aside], (f"{thing} ?", colour))
                yield {
                    "query": f"{colour} {thing}",
                    "answer": "noted",
                    "interactions": [{"query": query, "answer": said} for query, said in later],
                }
