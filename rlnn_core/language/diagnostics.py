"""What an update's episodes show: their statistics, samples of them, and a lack of signal."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from rlnn_core.language.episodes import Episode
from rlnn_core.language.model.tokenizer import reply_text
from rlnn_core.language.protocols import Tokenizer
from rlnn_core.learner import Record

UPDATES_WITHOUT_SIGNAL = 3


def statistics(episodes: Sequence[Episode]) -> Record:
    lengths = [len(x.token_ids) for x in episodes]
    record: Record = {
        "completion_length": fmean(lengths),
        "completion_length_min": min(lengths),
        "completion_length_max": max(lengths),
        "truncated_fraction": fmean(x.finish_reason == "length" for x in episodes),
    }
    chosen = [len(x.token_ids) if x.loss_mask is None else sum(x.loss_mask) for x in episodes]
    if any(chosen) and not math.isnan(mean := fmean([x.mean_log_prob for x in episodes], chosen)):
        record["entropy"] = -mean
    if outcomes := [x.outcome for x in episodes if x.outcome]:
        for name in ("turns", "tool_calls", "tool_errors"):
            record[name] = fmean(getattr(x, name) for x in outcomes)
        record["turn_limit_fraction"] = fmean(x.finish_reason == "turns" for x in episodes)
    return record


def samples(
    episodes: Sequence[Episode],
    tokenizer: Tokenizer,
    rewards: Sequence[float] | None = None,
    parts: Sequence[Mapping[str, float]] = (),
) -> list[Record]:
    return [
        {
            "group": x.group,
            "place": x.prompt.example.place,
            "prompt": x.prompt.example.prompt,
            "answer": x.prompt.example.answer,
            "completion": list(x.messages) or reply_text(tokenizer, x.token_ids),
            "tokens": len(x.token_ids),
            "finish_reason": x.finish_reason,
            "reward": None if rewards is None else rewards[row],
            "rewards": {name: float(score) for name, score in parts[row].items()} if parts else {},
        }
        for row, x in enumerate(episodes)
    ]


def groups_with_signal(episodes: Sequence[Episode], rewards: Sequence[float]) -> set[int]:
    """Those whose scored episodes do not all have one reward."""
    seen: dict[int, set[float]] = defaultdict(set)
    for episode, reward in zip(episodes, rewards, strict=True):
        seen[episode.group] |= set() if math.isnan(reward) else {reward}
    return {group for group, own in seen.items() if len(own) > 1}


def why_no_signal(episodes: Sequence[Episode], rewards: Sequence[float]) -> str:
    scored = {reward for reward in rewards if not math.isnan(reward)}
    outcomes = [x.outcome for x in episodes if x.outcome]
    calls = sum(x.tool_calls for x in outcomes)
    if not scored:
        return "no reward scored any completion"
    if fmean(x.finish_reason == "length" for x in episodes) > 0.5:
        return "most completions are cut short, so raise max_new_tokens"
    if sum(x.tool_errors for x in outcomes) >= max(1, calls or sum(x.turns for x in outcomes)):
        return "every tool call fails" if calls else "every step of the environment fails"
    if min(scored) >= 1:
        return "every completion earns the full reward, so the task may be learnt or too easy"
    if len({(x.group, *x.token_ids) for x in episodes}) == len({x.group for x in episodes}):
        return "a group's completions are all the same, so raise temperature"
    if outcomes and not calls and max(x.turns for x in outcomes) == 1:
        return "the model never calls a tool, so show it how in the prompt, or with SFT"
    if len(scored) == 1:
        return (
            f"every reward is {scored.pop():g}, so the task may be too hard, or the reward may not "
            "recognise the answers"
        )
    return "the reward depends on the prompt alone, or prompts are too easy or too hard"
