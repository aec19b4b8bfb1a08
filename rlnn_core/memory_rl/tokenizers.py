"""The two `TurnTokenizer`s that rlnn brings."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlnn_core.language.model.folder import find_tokenizer
from rlnn_core.language.model.tokenizer import load_tokenizer
from rlnn_core.memory_rl.protocols import TurnMarkers

_MARKERS = ("[BOS]", "[Q]", "[A]", "[EOS]")
_UNKNOWN, UNKNOWN_ID = "[UNK]", 0
_WORD = re.compile(r"\w+|[^\w\s]")


class WordTokenizer:
    """One id for each word and mark of some texts."""

    markers = TurnMarkers(1, 2, 4, 3)

    def __init__(self, texts: Iterable[str]) -> None:
        found = sorted({word for text in texts for word in _WORD.findall(text)})
        self.words = [_UNKNOWN, "[BOS]", "[Q]", "[EOS]", "[A]", *found]
        self.vocab_size = len(self.words)
        self._ids = {word: index for index, word in enumerate(self.words)}

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word, UNKNOWN_ID) for word in _WORD.findall(text)]

    def decode(self, token_ids: Sequence[int]) -> str:
        return " ".join(self.words[i] for i in token_ids if i not in self.markers)

    def save(self, folder: Path) -> None:
        (folder / "words.json").write_text(json.dumps({"format_version": 1, "words": self.words}))


class HubTurnTokenizer:
    """A Hugging Face tokenizer, with whichever of [BOS], [Q], [A] and [EOS] it lacks added."""

    def __init__(self, name: str) -> None:
        self._inner = load_tokenizer(find_tokenizer(name))
        self._inner.add_tokens(list(_MARKERS), special_tokens=True)
        self.markers = TurnMarkers(*self._inner.convert_tokens_to_ids(list(_MARKERS)))
        self.vocab_size = int(max(self._inner.get_vocab().values())) + 1

    def encode(self, text: str) -> list[int]:
        """A marker that the text spells out stays text."""
        return list(self._inner.encode(text, add_special_tokens=False, split_special_tokens=True))

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=True))

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
