"""Chat messages and template arguments, from the forms in which files hold them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from rlnn_core.errors import DataError
from rlnn_core.language.data.rows import plain_name

Message: TypeAlias = dict[str, Any]
"""A `role`, a `content` that is text or a list of text parts, and any other fields."""

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_CHAT_AS_TEXT = re.compile(
    rf"""\s*\[\s*\{{\s*["']({"|".join((*_FIELDS, *_SHAREGPT_FIELDS))})["']""", re.IGNORECASE
)
_HAS_ROLE = re.compile(r"""^\W*(content|value)["']|["'](role|from)["']""", re.IGNORECASE)
TABLE_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*(["'])[^"']+\2\s*:""")


def parsed(text: str) -> object:
    """A CSV holds a list or a table as JSON, or as Python if pandas wrote it. None if neither."""
    for parse in (json.loads, lambda x: ast.literal_eval(re.sub(r"\}\n \{", "}, {", x))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return None


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all the others in its column, as None."""
    if isinstance(value, dict):
        return {name: without_nulls(x) for name, x in value.items() if x is not None}
    return [without_nulls(x) for x in value] if isinstance(value, list) else value


def is_chat(value: object) -> bool:
    """Whether `value` starts as a list of messages, which may be written as text."""
    if isinstance(value, str):
        return bool(_CHAT_AS_TEXT.match(value) and _HAS_ROLE.search(value))
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and not {"role", "from"}.isdisjoint(map(plain_name, first))


def chat_of(value: object, where: str, column: str) -> list[Message] | None:
    """None if `value` is neither a list nor a chat written as text."""
    if isinstance(value, str) and is_chat(value) and not isinstance(value := parsed(value), list):
        raise DataError(f"{where}: {column} starts as a list of messages, but is not one")
    if not (isinstance(value, list | tuple) and value):
        return None
    return [_message(each, where, column) for each in value]


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def template_value(value: object, where: str, column: str) -> object:
    """A cell of one of `TEMPLATE_COLUMNS`, parsed if it is JSON text."""
    if isinstance(value, str) and value.strip() in ("", "[]", "{}", "null"):
        return parsed(value)
    if isinstance(value, str) and TABLE_AS_TEXT.match(value):
        text, value = value, parsed(value)
        if value is None:
            raise DataError(f"{where}: {column} starts as JSON, but is not: {text!r:.60}")
    if column == "tools" and isinstance(value, dict):
        return [value]
    if column == "tools" and isinstance(value, list):
        return [(parsed(x) or x) if isinstance(x, str) and "{" in x else x for x in value]
    return value


def template_arguments(columns: Mapping[str, object]) -> dict[str, Any]:
    """Those of `TEMPLATE_COLUMNS` that hold something a chat template can take."""
    tools, options = map(columns.get, TEMPLATE_COLUMNS)
    found: dict[str, Any] = {}
    if isinstance(tools, list) and tools and all(isinstance(x, dict) or callable(x) for x in tools):
        found["tools"] = tools
    if isinstance(options, dict) and options:
        found["chat_template_kwargs"] = options
    return found


def require_encodable(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise DataError(f"{where}: the prompt holds half of a Unicode pair") from None
    return text


def _message(given: object, where: str, column: str) -> Message:
    message: Message = {}
    for name, value in given.items() if isinstance(given, Mapping) else ():
        if value is not None:
            plain = plain_name(name)
            message[plain if plain in _FIELDS or plain in _SHAREGPT_FIELDS else name] = value
    for theirs, ours in _SHAREGPT_FIELDS.items():
        if ours not in message and theirs in message:
            message[ours] = message.pop(theirs)
    if isinstance(calls := message.get("tool_calls"), str):
        message["tool_calls"] = template_value(calls, where, "tool_calls")
    if not message.get("tool_calls"):  # Some templates ask only whether the field is there.
        message.pop("tool_calls", None)
    if "tool_calls" in message or "reasoning_content" in message:
        message.setdefault("content", "")
    role, content = message.pop("role", None), message.pop("content", None)
    if not (isinstance(role, str) and isinstance(content, str | list)):
        raise DataError(
            f"{where}: each message of {column} needs a role, and a content that is text or "
            f"a list of text parts; got {given!r:.80}"
        )
    role = role.strip().lower()
    if isinstance(content, list):
        content = [_text_part(part, where, column) for part in content]
    message = {"role": _SHAREGPT_ROLES.get(role, role), "content": content, **message}
    require_encodable(text_of(message), where)
    return _as_tool_calls(message) if role == "function_call" else message


def _text_part(part: object, where: str, column: str) -> dict[str, object]:
    fields = without_nulls(part) if isinstance(part, dict) else {"text": part}
    if fields.get("type", "text") != "text" or not isinstance(fields.get("text"), str):
        raise DataError(f"{where}: a message of {column} has a part that is not text: {part!r:.60}")
    return {"type": "text", **fields}


def _as_tool_calls(message: Message) -> Message:
    """ShareGPT writes a call, or a list of them, as JSON. Anything else stays as it was said."""
    found = parsed(text_of(message))
    calls = found if isinstance(found, list) and found else [found]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        return {**message, "role": "assistant"}
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return {**message, "role": "assistant", "content": "", "tool_calls": tool_calls}
