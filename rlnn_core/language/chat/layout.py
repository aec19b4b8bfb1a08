"""Where the turns lie in the text that a chat template writes."""

import re
from collections.abc import Sequence

from rlnn_core.language.chat.markers import Markers
from rlnn_core.language.chat.template import PROBE, Arguments, ChatTemplate, is_begun
from rlnn_core.language.data.messages import Message, text_of
from rlnn_core.language.thinking import CLOSES, OPENS


class Layout:
    """It is learnt by rendering short chats, so it needs no list of templates."""

    def __init__(self, template: ChatTemplate, markers: Markers, format_pattern: str) -> None:
        self._template, self._markers = template, markers
        own_tags = re.findall(r"(?<!\?P)<\w+>", format_pattern)
        self._tags = re.compile("|".join([OPENS.pattern, CLOSES.pattern, "<answer>", *own_tags]))
        user, answer = ({"role": role, "content": PROBE} for role in ("user", "assistant"))
        head, _, tail = template.probe([user]).rpartition(PROBE)
        whole = template.probe([user, answer], finished=True)
        self.closing = whole.rpartition(PROBE)[2]
        """What follows the assistant's words."""
        # From the end of the user's words to the start of the assistant's.
        self._header = self._tags.split(tail)[0].strip()
        self._loose_header = re.compile(r"\s*".join(map(re.escape, self._pieces(self._header))))
        with_system = template.probe([{"role": "system", "content": "x"}, user]).partition(PROBE)[0]
        # A template's date, or its default system prompt, may differ in a stored prompt.
        found = [markers.pattern.findall(text) for text in (head, with_system)]
        ending = markers.pattern.findall(tail)[:1]
        self._starts = tuple(
            {x for each in found for n, x in enumerate(each) if n == 0 or x not in ending}
            | ({head.strip()} - {""})
        )
        last = [*markers.pattern.finditer(head)][-1:]
        self._users_start = head[last[0].start() :] if last else head

    def begun_in(self, text: str) -> str | None:
        """What a wholly rendered prompt holds of the model's turn. None for any other text.

        Such a prompt starts as the template does, and its last turn is the assistant's and open.
        """
        if not (self._header and text.lstrip().startswith(self._starts)):
            return None
        headers = list(self._loose_header.finditer(text))
        if not headers or self._markers.pattern.search(begun := text[headers[-1].end() :]):
            return None
        return begun.lstrip()

    def users_text(self, text: str) -> tuple[int, int]:
        end = list(self._loose_header.finditer(text))[-1].start()
        start = text.rfind(self._users_start, 0, end)
        return (end, end) if start < 0 else (start + len(self._users_start), end)

    def opening(self, chat: Sequence[Message], arguments: Arguments) -> str:
        """The tags that the template opens the model's turn with, and any begun reply."""
        begun = text_of(chat[-1]) if is_begun(chat) else ""
        last = len(chat) - 1 - is_begun(chat)
        probed = [{**x, "content": PROBE} if n == last else x for n, x in enumerate(chat)]
        turn = self._template.render(probed, arguments).rpartition(PROBE)[2]
        if begun.strip() and begun.strip() in turn:
            turn = turn[: turn.rindex(begun.strip())]
        turn = self._markers.pattern.split(turn)[-1]
        return (turn[tag.start() :] if (tag := self._tags.search(turn)) else "") + begun

    def with_last_turn(self, chat: Sequence[Message], arguments: Arguments) -> str:
        """The model's prompt for the last message, and then that message.

        A finished chat need not start with that prompt: Mistral's template moves the system
        message, and DeepSeek-R1's drops the thinking that its prompt opens.
        """
        render, turn = self._template.render, chat[-1]
        prompt, whole = render(chat[:-1], arguments), render(chat, arguments, finished=True)
        if whole.startswith(prompt) or is_begun(chat[:-1]):
            return whole
        user = {"role": "user", "content": PROBE}
        asked, answered = render([user], arguments), render([user, turn], arguments, finished=True)
        tail, written = (text.partition(PROBE)[2] for text in (asked, answered))
        if written.startswith(tail):
            return prompt + written[len(tail) :]
        opening, said = self.opening(chat[:-1], arguments).strip(), text_of(turn).lstrip()
        if opening and said.startswith(opening) and not turn.get("tool_calls"):
            return prompt + said[len(opening) :].lstrip("\n") + self.closing
        if not whole.startswith(prompt.removesuffix(tail)):
            raise ValueError("its chat template writes another prompt once the reply is added")
        return whole

    def _pieces(self, text: str) -> list[str]:
        return self._markers.pattern.sub(r" \g<0> ", text).split()
