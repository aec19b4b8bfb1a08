"""DAPO's dynamic sampling: groups whose rewards are all equal make way for other prompts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

from rlnn_core.dataflow import Executor, Step
from rlnn_core.language.diagnostics import groups_with_signal
from rlnn_core.language.episodes import TokenizedPrompt

_DRAWING = ("actorGen", "rewInf")


def run_with_signal(
    executor: Executor,
    draw: Callable[[int], Sequence[TokenizedPrompt]],
    more_rounds: int,
    context: Mapping[str, object],
) -> Step:
    """Sample and score each round that `draw` gives until the batch is full, and then train.

    The step's data is the first round's, whose mean reward no choosing has biased.
    """
    rounds: list[Step] = []
    kept: dict[str, list[Any]] = {}
    groups: list[int] = []
    for number in range(1 + more_rounds):
        prompts = draw(number)
        rounds.append(step := executor._run(_DRAWING, {"prompt": prompts}, context))
        wanted = len({prompt.group for prompt in prompts})
        found = sorted(groups_with_signal(step.data["input_ids"], step.data["rew"]))
        groups += found[: wanted - len(groups)]
        for key, values in step.data.items():
            kept.setdefault(key, []).extend(compress(values, (x.group in groups for x in prompts)))
        if len(groups) == wanted:
            break
    rest = [name for name in executor.graph if name not in _DRAWING]
    trained, first = executor._run(rest, kept if groups else rounds[0].data, context), rounds[0]
    stats = {**first.stats, **trained.stats}
    stats["actorGen"] = {"sampling_rounds": len(rounds), "kept_fraction": len(groups) / wanted}
    seconds = {name: sum(step.seconds[name] for step in rounds) for name in _DRAWING}
    return Step(first.data, stats, seconds | trained.seconds)
