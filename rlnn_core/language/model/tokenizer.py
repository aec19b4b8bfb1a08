"""A model folder's tokenizer, as the `Tokenizer` protocol."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ModelError, require_extra
from rlnn_core.language.data.examples import Prompt
from rlnn_core.language.model.folder import read_json
from rlnn_core.language.protocols import Tokenizer


def load_tokenizer(folder: Path) -> Any:
    require_extra("llm", "transformers", "jinja2")
    from transformers import AutoTokenizer

    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*")):
        raise ModelError(f"{folder} has no tokenizer")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ModelError(f"cannot load the tokenizer in {folder}: {error}") from error


class HubTokenizer:
    def __init__(self, folder: Path, config: LanguageConfig) -> None:
        self._inner = load_tokenizer(folder)
        self._system = config.system_prompt
        self._wraps = config.use_chat_template and bool(self._inner.chat_template)
        stops: list[int | None] = [self._inner.eos_token_id]
        for path in (folder / "config.json", folder / "generation_config.json"):
            named = read_json(path).get("eos_token_id") if path.exists() else None
            stops += named if isinstance(named, list) else [named]
        self.stop_ids = tuple(sorted({stop for stop in stops if stop is not None}))

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and not self._wraps:
            return list(
                self._inner.encode(f"{self._system}\n\n{prompt}" if self._system else prompt)
            )
        return self._chat(prompt, [])

    def encode_with_reply(self, prompt: Prompt, reply: str) -> list[int]:
        if isinstance(prompt, str) and not self._wraps:
            return self.encode(prompt + reply)
        return self._chat(prompt, [{"role": "assistant", "content": reply}])

    def _chat(self, prompt: Prompt, reply: list[dict[str, str]]) -> list[int]:
        if not self._inner.chat_template:
            raise ValueError("it is a chat, and this model's tokenizer has no chat template")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        text = self._inner.apply_chat_template(
            [*messages, *reply], add_generation_prompt=not reply, tokenize=False
        )
        return list(self._inner.encode(text, add_special_tokens=False))

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=True))

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


def reply_text(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    stopped = bool(token_ids) and token_ids[-1] in tokenizer.stop_ids
    return tokenizer.decode(token_ids[:-1] if stopped else token_ids)
