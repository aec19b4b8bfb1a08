"""The `format` reward: whether a whole turn has the form that a pattern gives."""

import re
from collections import Counter

from rlnn_core.language.thinking import CLOSES, OPENS

_TAGS_IN_A_PATTERN = re.compile(r"(?<!\?P)<(/?)(?:\((?:\?:|\?P<\w+>)?)?([a-zA-Z][\w|]*)\)?>")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_TAG = re.compile(r"</?\w+>")


class Format:
    """A tag may occur only as often as the pattern spells it, since `.*?` would match repeats."""

    def __init__(self, pattern: str) -> None:
        self._matches = re.compile(pattern, re.DOTALL).fullmatch
        spelt = Counter(
            (name, slash)
            for slash, names in _TAGS_IN_A_PATTERN.findall(pattern.replace(r"\/", "/"))
            for name in names.split("|")
        )
        self._most = {
            f"<{slash}{name}>": max(spelt[name, ""], spelt[name, "/"])
            for name, _ in ([] if _REPEATED_GROUP.search(pattern) else spelt)
            for slash in ("", "/")
        }

    def __call__(self, opening: str, reply: str) -> bool:
        """`opening` is the part of the turn that the template or the prompt wrote."""
        turn = opening + reply
        if any(turn.count(tag) > most for tag, most in self._most.items()):
            return False
        # The model cannot help what was written for it, so a pattern need not allow for words
        # before the first tag, nor for thinking that is already closed.
        starts = {0, first.start() if (first := _TAG.search(opening)) else 0}
        if not OPENS.search(rest := CLOSES.split(opening)[-1]):
            starts.add(len(opening) - len(rest))
        return any(self._matches(turn[start:].strip()) for start in starts)
