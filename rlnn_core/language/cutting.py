"""Shortening a prompt before its template is applied, so that the template stays whole."""

from bisect import bisect_right
from collections.abc import Callable

from rlnn_core.language.chat.template import SYSTEM_ROLES, is_begun
from rlnn_core.language.data.examples import Prompt
from rlnn_core.language.data.messages import Message, text_of


def shortened(
    prompt: Prompt,
    encode: Callable[[Prompt], list[int]],
    limit: int,
    span: tuple[int, int] | None = None,
) -> list[int] | None:
    """The tokens of as much of the prompt's end as fits, or None if no text does.

    A chat loses its oldest exchanges first. If the prompt is rendered already, `span` is the part
    of its text that may go.
    """
    if isinstance(prompt, str) or span is not None:
        text = prompt if isinstance(prompt, str) else text_of(prompt[0])
        start, end = span or (0, len(text))

        def keeping(count: int) -> Prompt:
            kept = text[:start] + text[end - count :]
            return kept if isinstance(prompt, str) else [{**prompt[0], "content": kept}]

        return _most(lambda count: encode(keeping(count)), end - start, limit)
    chat = prompt
    for turn in [n for n, message in enumerate(prompt) if message["role"] == "user"][1:]:
        chat = [*(x for x in prompt[:turn] if x["role"] in SYSTEM_ROLES), *prompt[turn:]]
        if len(ids := encode(chat)) <= limit:
            return ids
    longest = max(len(text_of(message)) for message in chat)
    return _most(lambda count: encode(_capped(chat, count)), longest, limit)


def _capped(chat: list[Message], count: int) -> list[Message]:
    """Each message keeps its last `count` characters. The system's and a begun reply stay whole."""
    said = chat[:-1] if is_begun(chat) else chat
    capped = [
        x
        if x["role"] in SYSTEM_ROLES or len(text_of(x)) <= count
        else {**x, "content": text_of(x)[-count:]}
        for x in said
    ]
    return [*capped, *chat[len(said) :]]


def _most(encode: Callable[[int], list[int]], longest: int, limit: int) -> list[int] | None:
    count = bisect_right(range(1, longest + 1), limit, key=lambda count: len(encode(count)))
    return encode(count) if count else None
