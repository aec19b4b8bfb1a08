"""A model folder's tokenizer, as the `Tokenizer` protocol."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ConfigError, ModelError, require_extra
from rlnn_core.language.chat.layout import Layout
from rlnn_core.language.chat.markers import Markers
from rlnn_core.language.chat.template import (
    RESERVED,
    SYSTEM_ROLES,
    Arguments,
    ChatTemplate,
    is_begun,
)
from rlnn_core.language.chat.turns import Turns
from rlnn_core.language.data.examples import Prompt
from rlnn_core.language.data.messages import Message, text_of
from rlnn_core.language.model.folder import stop_ids_in
from rlnn_core.language.protocols import Tokenizer
from rlnn_core.language.thinking import left_open

_SHIPPED = {"chatml-tools": Path(__file__).parents[1] / "chat/chatml-tools.jinja"}
_OTHER_TEMPLATE = re.compile(
    r"\s*(?:<[|｜][^\s<>]{1,40}[|｜]>|(?:<s> ?)?\[INST\]|(?:<bos>)?<start_of_turn>)"
)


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
    """`row`, wherever a method takes it, is one example's `tools` and `chat_template_kwargs`."""

    def __init__(
        self,
        folder: Path | None,
        config: LanguageConfig,
        inner: Any = None,
        *,
        stop_ids: Sequence[int] = (),
        learns_template: bool = False,
    ) -> None:
        """`inner` is a loaded tokenizer, in place of the folder's, and `stop_ids` are more.

        A model that `learns_template` also stops at the token that ends a turn there.
        """
        self._system, self._arguments = config.system_prompt, config.chat_template_kwargs or {}
        _require_unreserved(self._arguments)
        # mlx-lm's wraps transformers', and may know of more stop tokens.
        stops: list[int | None] = list(vars(inner).get("_eos_token_ids", ())) if inner else []
        inner = inner._tokenizer if stops else inner
        self._inner = load_tokenizer(folder) if folder and inner is None else copy.copy(inner)
        if config.chat_template is not None:
            self._inner.chat_template = _template_text(config.chat_template)
        stops += [self._inner.eos_token_id, *stop_ids, *(stop_ids_in(folder) if folder else ())]
        self.stop_ids = tuple(sorted({stop for stop in stops if stop is not None}))
        self._wraps = config.use_chat_template and bool(self._inner.chat_template)
        self._template = ChatTemplate(self._inner)
        written = self._template.sample_text()
        self._markers = Markers(self._inner, self.stop_ids, written, config.format_pattern)
        self._layout = Layout(self._template, self._markers, config.format_pattern)
        closing = self._markers.encode(self._layout.closing)
        marks = [x for x in closing if x in self._inner.added_tokens_decoder]
        if (learns_template or config.chat_template) and not {*closing} & {*self.stop_ids}:
            self.stop_ids = tuple(sorted({*self.stop_ids, *marks[:1]}))

    def encode(self, prompt: Prompt, **row: Any) -> list[int]:
        if (text := self._as_it_is(prompt)) is not None:
            return self._encode_text(prompt, text)
        return self._encode_chat(self._chat(prompt), row, finished=False)

    def encode_with_reply(
        self, prompt: Prompt, /, reply: str | Sequence[Any], **row: Any
    ) -> list[int]:
        """The finished conversation, as a reward model reads it. `reply` may be messages."""
        if not isinstance(reply, str):
            return self._encode_chat([*self._chat(prompt), *reply], row, finished=True)
        if (text := self._rendered(prompt)) is not None:
            return self._markers.encode(text + self._markers.hidden(reply) + self._layout.closing)
        if (text := self._as_it_is(prompt)) is not None:
            return self._encode_text(prompt, text + reply)
        chat = self._chat(prompt)
        begun = chat.pop() if is_begun(chat) else {"role": "assistant", "content": ""}
        chat.append({**begun, "content": text_of(begun) + reply})
        return self._encode_chat(chat, row, finished=True)

    def encode_plain(self, text: str) -> list[int]:
        """With no template, and with any BOS."""
        has_bos = bool(self._inner.bos_token) and text.startswith(self._inner.bos_token)
        return list(self._inner.encode(text, add_special_tokens=not has_bos))

    def encode_chat(self, prompt: Prompt, *, finished: bool, **row: Any) -> list[int]:
        if not self._inner.chat_template:
            raise ValueError(
                "it is a chat, and this tokenizer has no chat template; set chat_template"
            )
        return self._encode_chat(self._chat(prompt), row, finished=finished)

    def encode_turn(self, chat: Prompt, **row: Any) -> tuple[list[int], list[int]]:
        """The prompt for a chat's last message, and that prompt with the message after it."""
        before = self.encode_chat(chat[:-1], finished=False, **row)
        chat, arguments = self._markers.hidden([self._chat(chat), self._merged(row)])
        return before, self._markers.encode(self._layout.with_last_turn(chat, arguments))

    def is_plain(self, prompt: Prompt) -> bool:
        """Whether it gets no template, as one does not that holds it already."""
        return self._rendered(prompt) is not None or (isinstance(prompt, str) and not self._wraps)

    def unused(self, prompt: Prompt, **row: Any) -> list[str]:
        return self._template.unused(self._chat(prompt), self._merged(row))

    def turns(self, tools: Sequence[object]) -> Turns:
        if not self._wraps:
            raise ModelError("tools and environments need a chat template; set chat_template")
        arguments = self._merged({"tools": list(tools)})
        return Turns(self._inner, self._template, self._markers, self.stop_ids, arguments)

    @property
    def has_template(self) -> bool:
        return bool(self._inner.chat_template)

    @property
    def eos_id(self) -> int | None:
        eos: int | None = self._inner.eos_token_id
        return eos

    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    def opening(self, prompt: Prompt, **row: Any) -> str:
        """What the template or the prompt has already written of the model's turn."""
        if (text := self._as_it_is(prompt)) is None:
            return self._layout.opening(
                *self._markers.hidden([self._chat(prompt), self._merged(row)])
            )
        begun = self._layout.begun_in(text)
        return left_open(text) if begun is None else begun

    def users_text(self, prompt: Prompt) -> tuple[int, int] | None:
        """Where the user's last message lies in a prompt that is rendered already."""
        text = self._rendered(prompt)
        return None if text is None else self._layout.users_text(text)

    def remarks(self, prompt: Prompt, **row: Any) -> list[str]:
        """What a user should be told of a prompt, each as the end of "3 prompts …"."""
        arguments = self._merged(row)
        if self._as_it_is(prompt) is None:
            chat = self._chat(prompt)
            remarks = [
                f"have {what}, which the chat template does not use"
                for what in self._template.unused(chat, arguments)
            ]
            if self._markers.hidden(chat) != chat:
                remarks.append("spell a marker of the chat template in a message; it stays text")
            elif any(_OTHER_TEMPLATE.match(text_of(message)) for message in chat):
                remarks.append("seem to hold another model's chat template, and get this one's too")
            return remarks
        unused = ["tools"] * ("tools" in arguments)
        unused += ["chat_template_kwargs"] * bool(arguments.keys() - {"tools"})
        if self._rendered(prompt) is None:
            return [f"get no chat template, so {name} has no effect on them" for name in unused]
        unused += ["system_prompt"] * bool(self._system)
        without = f", without {' or '.join(unused)}" * bool(unused)
        return [f"already hold the chat template, and are used as they are{without}"]

    def decode(self, token_ids: Sequence[int]) -> str:
        kept = [token for token in token_ids if token not in self._markers.unspoken]
        return str(self._inner.decode(kept, skip_special_tokens=False))

    def _rendered(self, prompt: Prompt) -> str | None:
        if not isinstance(prompt, str):
            if len(prompt) != 1 or prompt[0]["role"] != "user":
                return None
            prompt = text_of(prompt[0])
        return None if self._layout.begun_in(prompt) is None else prompt

    def _as_it_is(self, prompt: Prompt) -> str | None:
        """The text of a prompt that gets no template."""
        if (text := self._rendered(prompt)) is not None:
            return text
        if isinstance(prompt, str) and not self._wraps:
            return f"{self._system}\n\n{prompt}" if self._system else prompt
        if not self._inner.chat_template:
            raise ValueError("it is a chat, and this model's tokenizer has no chat template")
        return None

    def _encode_text(self, prompt: Prompt, text: str) -> list[int]:
        has_bos = bool(self._inner.bos_token) and text.startswith(self._inner.bos_token)
        adds = isinstance(prompt, str) and not self._wraps and not has_bos
        return list(self._inner.encode(text, add_special_tokens=adds))

    def _encode_chat(self, chat: list[Message], row: Arguments, *, finished: bool) -> list[int]:
        chat, arguments = self._markers.hidden([chat, self._merged(row)])
        return self._markers.encode(self._template.render(chat, arguments, finished=finished))

    def _chat(self, prompt: Prompt) -> list[Message]:
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self._system and chat[0]["role"] not in SYSTEM_ROLES:
            return [{"role": "system", "content": self._system}, *chat]
        return chat

    def _merged(self, row: Arguments) -> Arguments:
        _require_unreserved(own := row.get("chat_template_kwargs") or {})
        return {**self._arguments, **own, **({"tools": row["tools"]} if row.get("tools") else {})}

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


def _template_text(setting: str) -> str:
    path = _SHIPPED.get(setting) or (Path(setting) if setting.endswith(".jinja") else None)
    if path is None and "{" not in setting:
        raise ConfigError(
            f"chat_template must be a template, a .jinja file or chatml-tools, got {setting!r}"
        )
    try:
        return setting if path is None else path.expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"chat_template: cannot read {setting}: {error}") from error


def _require_unreserved(arguments: Arguments) -> None:
    if reserved := sorted(RESERVED & arguments.keys()):
        raise ConfigError(f"chat_template_kwargs cannot set {reserved[0]}, which rlnn sets itself")


def reply_text(tokenizer: Tokenizer, token_ids: Sequence[int]) -> str:
    stopped = bool(token_ids) and token_ids[-1] in tokenizer.stop_ids
    return tokenizer.decode(token_ids[:-1] if stopped else token_ids)
