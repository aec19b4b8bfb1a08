"""A run's samples of completions, and how they are shown."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent
from typing import Any

from rlnn_core.learner import Record

SAMPLES, FORMAT_VERSION = "samples.jsonl", 1
_LONGEST_PROMPT = 400


def chosen(samples: Sequence[Record], count: int) -> list[Record]:
    """Evenly spaced from the best reward to the worst, so that both are there."""
    ranked = sorted(samples, key=lambda x: -reward_of(x))
    count = min(count, len(ranked))
    places = (round(at * (len(ranked) - 1) / max(count - 1, 1)) for at in range(count))
    return [{"format_version": FORMAT_VERSION, **ranked[place]} for place in places]


def reward_of(sample: Record) -> float:
    reward = sample.get("reward")
    return reward if isinstance(reward, int | float) and not math.isnan(reward) else -math.inf


def shown(sample: Record, *, whole: bool) -> str:
    parts = ", ".join(f"{name} {_number(x)}" for name, x in sample.get("rewards", {}).items())
    facts = [f"update {sample['steps']}", f"{sample.get('tokens')} tokens"]
    facts[1:1] = [f"reward {_number(sample.get('reward'))} ({parts})"] if parts else []
    limit = {"length": "cut at max_new_tokens", "turns": "cut at max_turns"}
    facts += [limit[reason]] if (reason := sample.get("finish_reason")) in limit else []
    prompt = list(_turns(sample.get("prompt"), "prompt"))
    if not whole:
        role, text = prompt[-1]
        prompt = [(role, "…" * (len(text) > _LONGEST_PROMPT) + text[-_LONGEST_PROMPT:])]
    turns = [*prompt, *_turns(sample.get("completion"), "completion")]
    turns += [("answer", str(sample["answer"]))] if sample.get("answer") else []
    # Indented, so that no text of the model's can pass for a heading.
    body = "".join(f"{role}:\n{indent(text, '    ', lambda _: True)}\n" for role, text in turns)
    return f"== {', '.join(facts)}; {sample.get('place')}\n{body}"


def _turns(given: Any, name: str) -> Iterator[tuple[str, str]]:
    if not isinstance(given, list):
        yield name, str(given)
        return
    for message in given:
        lines = [f"(thinks) {x}" for x in [message.get("reasoning_content")] if x]
        lines += [_text(message)] if message.get("content") else []
        for call in message.get("tool_calls") or ():
            own = call.get("function", call)
            lines.append(
                f"(calls) {own.get('name')} {json.dumps(own.get('arguments'), ensure_ascii=False)}"
            )
        yield str(message.get("role")), "\n".join(lines)


def _text(message: Mapping[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(x.get("text", "") for x in content)


def _number(x: object) -> str:
    return f"{x:.4g}" if isinstance(x, int | float) else "unscored"
