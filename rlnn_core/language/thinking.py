"""The tags that a model thinks between."""

import re

_NAMES = "think|thinking|thought|reasoning|seed:think"
OPENS = re.compile(rf"<(?:{_NAMES})>|\[THINK\]|<\|begin_of_thought\|>|<\|START_THINKING\|>")
CLOSES = re.compile(rf"</(?:{_NAMES})>|\[/THINK\]|<\|end_of_thought\|>|<\|END_THINKING\|>")


def after_thinking(turn: str) -> str:
    """Nothing follows thinking that never closed."""
    rest = CLOSES.split(turn)[-1]
    return "" if OPENS.search(rest) else rest


def is_thinking_tag(text: str) -> bool:
    return bool(OPENS.fullmatch(text) or CLOSES.fullmatch(text))


def left_open(text: str) -> str:
    """The tag that `text` ends by opening, if any, with the space after it."""
    found = re.search(rf"(?:{OPENS.pattern}|<answer>)\s*$", text[-100:])
    return found[0] if found else ""
