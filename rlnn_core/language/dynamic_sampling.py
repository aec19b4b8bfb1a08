"""DAPO's dynamic sampling: groups whose rewards are all equal make way for other prompts."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

from rlnn_core.dataflow import Executor, Step
from rlnn_core.language.diagnostics import groups_with_signal
from rlnn_core.language.overlap import DRAWING, SAMPLING


def train_on_rounds(
    executor: Executor,
    draw: Callable[[int], Step],
    more_rounds: int,
    context: Mapping[str, object],
) -> Step:
    """`draw` samples and scores a round. Take rounds until the batch is full, and then train.

    The step's data is the first round's, whose mean reward no choosing has biased.
    """
    rounds = [first := draw(0)]
    kept: dict[str, list[Any]] = {}
    groups: list[int] = []
    wanted = len({prompt.group for prompt in first.data["prompt"]})
    while more_rounds:
        data = rounds[-1].data
        found = sorted(groups_with_signal(data["input_ids"], data["rew"]))
        groups += found[: wanted - len(groups)]
        chosen = [prompt.group in groups for prompt in data["prompt"]]
        for key, values in data.items():
            kept.setdefault(key, []).extend(compress(values, chosen))
        if len(groups) == wanted or len(rounds) > more_rounds:
            break
        rounds.append(draw(len(rounds)))
    rest = [name for name in executor.graph if name not in DRAWING]
    trained = executor._run(rest, kept if groups else first.data, context)
    stats = {**first.stats, **trained.stats}
    if more_rounds:
        stats[SAMPLING] = {"sampling_rounds": len(rounds), "kept_fraction": len(groups) / wanted}
    seconds = {name: sum(step.seconds[name] for step in rounds) for name in DRAWING}
    return Step(first.data, stats, seconds | trained.seconds)
