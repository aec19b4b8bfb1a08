"""A tokenizer's chat template, and what it makes of each part of a chat."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from rlnn_core.language.data.messages import Message, text_of

Arguments: TypeAlias = Mapping[str, Any]

SYSTEM_ROLES = ("system", "developer")
RESERVED = frozenset(
    {
        *("conversation", "messages", "chat_template", "add_generation_prompt", "tokenize"),
        *("continue_final_message", "padding", "truncation", "max_length", "return_tensors"),
        *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
        "sanitize_control_tokens",
    }
)
"""`apply_chat_template` takes these for itself, so they would not reach the template."""
PROBE = "Zq7Probe"
"""Text that no template writes, to find where one puts a message."""
_USER, _ASSISTANT = ({"role": role, "content": "x"} for role in ("user", "assistant"))
_REASONING = ("reasoning_content", "reasoning", "thinking")
"""transformers passes each of these under the others' names too."""


class _Forms(NamedTuple):
    """In which forms a template writes out a role's content."""

    text: bool
    parts: bool


def is_begun(chat: Sequence[Message]) -> bool:
    return bool(chat[-1]["role"] == "assistant")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        source = " ".join(given.values()) if isinstance(given, dict) else given
        self._words = set(re.findall(r"\w+", source))
        self._forms: dict[str, _Forms] = {}

    def render(
        self, chat: Sequence[Message], arguments: Arguments, *, finished: bool = False
    ) -> str:
        """Unless it is `finished`, the text ends where the model goes on."""
        return self._apply(list(map(self._readable, chat)), arguments, finished=finished)

    def probe(self, chat: Sequence[Message], *, finished: bool = False) -> str:
        """Empty if the template refuses such a chat."""
        try:
            return self.render(chat, {}, finished=finished)
        except Exception:
            return ""

    def sample_text(self) -> str:
        """Text with each of the markers that the usual roles get."""
        chats = [_USER], [{"role": "system", "content": "x"}, _USER], [_USER, _ASSISTANT, _USER]
        return "".join(map(self.probe, chats))

    def unused(self, chat: Sequence[Message], arguments: Arguments) -> list[str]:
        """What a chat and its arguments have that this template never reads."""
        read = self._words | {"role", "content"}
        read |= set(_REASONING if read.intersection(_REASONING) else ())
        fields = dict.fromkeys(name for message in chat for name in message if name not in read)
        roles = dict.fromkeys(x["role"] for x in chat if not any(self._forms_of(x["role"])))
        return [
            *(
                "tools" if name == "tools" else f"chat_template_kwargs.{name}"
                for name in arguments
                if name not in self._words
            ),
            *(f"a message with {name}" for name in fields),
            *(f"a message from {role!r}" for role in roles),
        ]

    def _readable(self, message: Message) -> Message:
        """Given the form that it does not expect, a template prints a `repr`, or nothing."""
        forms, is_text = self._forms_of(message["role"]), isinstance(message["content"], str)
        if is_text and forms.parts and not forms.text:
            return {**message, "content": [{"type": "text", "text": message["content"]}]}
        return message if is_text or forms.parts else {**message, "content": text_of(message)}

    def _forms_of(self, role: str) -> _Forms:
        if role not in self._forms:
            parts = [{"type": "text", "text": f"{PROBE}{n}"} for n in range(2)]
            as_text, as_parts = (self._with(role, content) for content in (PROBE, parts))
            takes_parts = (as_parts or "").count(PROBE) == 2
            takes_parts &= not re.search(rf"""["']text["']: ?["']{PROBE}""", as_parts or "")
            # A template that refuses the probe will refuse a real chat aloud, if it must.
            self._forms[role] = _Forms(
                PROBE in as_text if as_text is not None else not takes_parts, takes_parts
            )
        return self._forms[role]

    def _with(self, role: str, content: object) -> str | None:
        """A short chat that has this message, with its other messages in the same form."""
        plain = "x" if isinstance(content, str) else [{"type": "text", "text": "x"}]
        user, assistant = ({**x, "content": plain} for x in (_USER, _ASSISTANT))
        message = {"role": role, "content": content}
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
        chats: dict[str, list[Message]] = {
            "user": [message],
            "assistant": [user, message, user],
            "tool": [
                user,
                {**assistant, "tool_calls": [call]},
                {**message, "tool_call_id": "a" * 9},
            ],
        }
        try:
            return self._apply(chats.get(role, [message, user]), {}, finished=False)
        except Exception:
            return None

    def _apply(self, chat: Sequence[Message], arguments: Arguments, *, finished: bool) -> str:
        continues = not finished and is_begun(chat)
        text: str = self._tokenizer.apply_chat_template(
            list(chat),
            add_generation_prompt=not (finished or continues),
            continue_final_message=continues,
            tokenize=False,
            **arguments,
        )
        return text
