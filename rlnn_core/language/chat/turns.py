"""What lies between a model's turns, and what a turn says, as a chat template has them.

Earlier turns are never rendered again. A template may rewrite them, as Qwen3's drops their
thinking, and even the same text may be encoded as other tokens than those that were sampled.
"""

import re
from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from rlnn_core.batching import shared_length
from rlnn_core.errors import ModelError
from rlnn_core.language.chat import tool_calls
from rlnn_core.language.chat.markers import Markers
from rlnn_core.language.chat.template import PROBE, Arguments, ChatTemplate
from rlnn_core.language.chat.tool_calls import Call, Reader
from rlnn_core.language.data.messages import Message
from rlnn_core.language.thinking import CLOSES, OPENS, after_thinking

_USER = {"role": "user", "content": "x"}
_ID = "a" * 9  # Mistral's template takes no other length.
_RESULT = "Zq7Result"
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_ADVICE = "set chat_template to one that does, such as chatml-tools for a ChatML model"


class Turn(NamedTuple):
    text: str
    """All that the model wrote, with its thinking."""
    message: Message
    calls: list[Call]


class Turns:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        markers: Markers,
        stop_ids: Collection[int],
        arguments: Arguments,
    ) -> None:
        """`arguments` are the template's, with any `tools`."""
        self._tokenizer, self._template, self._markers = tokenizer, template, markers
        self._arguments, self._stop_ids = arguments, stop_ids
        self._stop = re.compile("|".join(re.escape(self.spelt([x])) for x in stop_ids) or "(?!)")
        tools = arguments.get("tools")
        answer = {"role": "tool", "name": "f"} if tools else {"role": "user"}
        try:
            prompt = template.render([_USER], arguments)
            whole = self._rendered([{**answer, "content": _RESULT}], arguments)
        except Exception as error:
            raise ModelError(
                f"the chat template cannot write such turns: {error}; {_ADVICE}"
            ) from error
        if tools and prompt == template.render([_USER], {**arguments, "tools": None}):
            raise ModelError(f"the chat template does not show the model its tools; {_ADVICE}")
        if PROBE not in whole or _RESULT not in whole:
            raise ModelError(f"the chat template does not write tool calls and results; {_ADVICE}")
        turn, rest = self._parted(whole)
        # `<think>` and `<tool_call>` start alike.
        turn = turn[len(re.sub(r"<[^<>]*\Z", "", prompt[: shared_length(prompt, turn)])) :]
        own = _TAG.findall(turn)
        tags = _TAG.findall(rest.partition(_RESULT)[0])
        self.others_markers = [x for x in tags if x not in own and not self._stop.fullmatch(x)]
        """What the template writes before a result, and never in the model's turn."""
        self._reader = self._reader_of(CLOSES.split(turn)[-1], tools) if tools else None

    def spelt(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=False))

    def between(self, answers: Sequence[Message], row: Arguments) -> list[int]:
        """From the stop token of the model's turn, through `answers`, to the start of its next."""
        own = {
            **self._arguments,
            **(row.get("chat_template_kwargs") or {}),
            "tools": row.get("tools"),
        }
        return self._markers.encode(
            self._parted(self._rendered(*self._markers.hidden([answers, own])))[1]
        )

    def read(self, token_ids: Sequence[int], opening: str, tools: Collection[str]) -> Turn:
        """A call inside the model's thinking is not one."""
        said = token_ids[:-1] if token_ids[-1] in self._stop_ids else token_ids
        text = self.spelt([token for token in said if token not in self._markers.unspoken])
        whole = opening + self.spelt(said)
        words, calls = after_thinking(whole), list[Call]()
        message: Message = {"role": "assistant"}
        if thought := OPENS.sub("", CLOSES.sub("", whole[: len(whole) - len(words)])).strip():
            message["reasoning_content"] = thought
        if tools and self._reader is not None:
            words, calls = self._reader(words)
        if readable := [
            {"name": x.name, "arguments": deepcopy(x.arguments)} for x in calls if not x.error
        ]:
            message["tool_calls"] = [{"type": "function", "function": x} for x in readable]
        message["content"] = (words if readable else after_thinking(opening + text)).strip()
        return Turn(text, message, calls)

    def _rendered(self, answers: Sequence[Message], arguments: Arguments) -> str:
        """After a stand-in for the model's turn, which ends with the first `PROBE`."""
        turn: Message = {"role": "assistant", "content": PROBE}
        if answers[0]["role"] == "tool":
            function = {"name": "f", "arguments": {"text": PROBE}}
            call = {"id": _ID, "type": "function", "function": function}
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            answers = [{**answer, "tool_call_id": _ID} for answer in answers]
        return self._template.render([_USER, turn, *answers], arguments)

    def _parted(self, whole: str) -> tuple[str, str]:
        stop = self._stop.search(whole, whole.index(PROBE))
        if stop is None or _RESULT in whole[: stop.start()]:
            raise ModelError(
                "the chat template ends the model's turn with none of its stop tokens; add the id "
                "of the token that does to eos_token_id, in the model's generation_config.json"
            )
        return whole[: stop.start()], whole[stop.start() :]

    def _reader_of(self, turn: str, tools: Sequence[Any]) -> Reader:
        """The first that reads back the call that the template wrote."""
        opener = turn.partition("{")[0].strip().removesuffix("[").strip()
        readers: list[Reader] = [
            partial(tool_calls.read_json, opener),
            partial(tool_calls.read_tags, tools),
            partial(tool_calls.read_by_template, self._tokenizer, tools),
        ]
        for reader in readers:
            if reader(turn)[1] == [Call("f", {"text": PROBE})]:
                return reader
        raise ModelError(
            f"rlnn cannot read tool calls in this chat template's form, {turn.strip()!r:.120}; "
            "give the tokenizer a response_template, or set chat_template"
        )
