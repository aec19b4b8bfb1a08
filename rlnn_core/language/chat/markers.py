"""Turn markers, which only a template may write, as against tags, which are part of what is said.

transformers' `sanitize_control_tokens` does not serve: it also turns `<think>` into text, so that
a system prompt that names the tag, or a reply begun with it, is no longer what the model knows.
"""

import json
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from rlnn_core.language.thinking import is_thinking_tag

# Unicode sets these aside for a program's own use, so no text holds them.
_SPELT, _WRITTEN = "\ufdd0", "\ufdd1"
_HIDDEN = re.compile(rf"{_SPELT}(\d+){_SPELT}")


class Markers:
    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int], written: str, format_pattern: str
    ) -> None:
        """`written` is a sample of the template's own text."""
        self._tokenizer = tokenizer
        added = {n: x for n, x in tokenizer.added_tokens_decoder.items() if x.content.strip()}
        spellings = {token.content for token in added.values()}
        named = {getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad", "unk")}
        pattern = format_pattern.replace("\\", "") + "<answer></answer>"
        self._ids: dict[str, int] = {}
        self.unspoken = {*named, *stop_ids} & {n for n, x in added.items() if x.special}
        """The tokens that decoding leaves out."""
        for number, token in added.items():
            text = token.content
            if number not in self.unspoken and (is_thinking_tag(text) or text in pattern):
                continue
            is_paired = re.fullmatch(r"</?\w+>", text) and _partner(text) in spellings
            if number in self.unspoken or text in written or (token.special and not is_paired):
                self._ids[text] = number
            if token.special and text in written:
                self.unspoken.add(number)
        self._spellings = {number: text for text, number in self._ids.items()}
        self.pattern = _any_of(self._ids)

    def hidden(self, value: Any) -> Any:
        """`value`, with a stand-in for each marker that any text in it spells."""
        if isinstance(value, str):
            value = value.replace(_SPELT, "\ufffd").replace(_WRITTEN, "\ufffd")
            return self.pattern.sub(lambda x: f"{_SPELT}{self._ids[x[0]]}{_SPELT}", value)
        if isinstance(value, dict):
            return {self.hidden(key): self.hidden(x) for key, x in value.items()}
        return list(map(self.hidden, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        """The markers in `text` become their tokens, and the stand-ins become ordinary text."""
        if _SPELT not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        text = self.pattern.sub(lambda x: _renamed(self._ids[x[0]]), text)
        text = _HIDDEN.sub(lambda x: self._spellings[int(x[1])], text)
        copy, true_ids = self._with_markers_renamed
        ids = copy.encode(text, add_special_tokens=False).ids
        for number in set(ids) - {self._tokenizer.unk_token_id}:
            if (token := copy.id_to_token(number)) in self._ids:
                raise ValueError(
                    f"a message spells {token}, which this tokenizer cannot keep as text"
                )
        return [true_ids.get(number, number) for number in ids]

    @cached_property
    def _with_markers_renamed(self) -> tuple[Any, dict[int, int]]:
        """Encoding the text piece by piece would change how its spaces and its words are read."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError("a message spells a turn marker, which needs a tokenizer.json")
        backend = self._tokenizer.backend_tokenizer
        document, true_ids = json.loads(backend.to_str()), {}
        for token in document["added_tokens"]:
            if token["content"] in self._ids:
                token |= {"content": _renamed(token["id"]), "normalized": False}
            true_ids[token["content"]] = token["id"]
        document |= {"truncation": None, "padding": None, "post_processor": None}
        copy = type(backend).from_str(json.dumps(document))
        return copy, {copy.token_to_id(text): number for text, number in true_ids.items()}


def _renamed(number: int) -> str:
    return f"{_WRITTEN}{number}{_WRITTEN}"


def _partner(tag: str) -> str:
    return tag.replace("</", "<") if tag.startswith("</") else tag.replace("<", "</")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
