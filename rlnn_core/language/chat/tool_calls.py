"""Finding tool calls in a model's turn, in the forms that chat templates write them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any] = {}
    error: str = ""
    """Why it cannot be read, which the model is told."""


Reader: TypeAlias = Callable[[str], tuple[str, list[Call]]]
"""From what follows a turn's thinking, to its words before any call, and its calls."""

_FUNCTION = re.compile(r"(?:<tool_call>\s*)?<function=([^<>\s]+)>(.*?)(</function>|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_UNREADABLE = "unknown"


def read_json(opener: str, text: str) -> tuple[str, list[Call]]:
    """An object, or a list of them, after each `opener`. With none, it must start the turn."""
    words, *parts = text.split(opener) if opener else ("", text)
    calls = []
    for part in parts:
        try:
            found, _ = json.JSONDecoder().raw_decode(part.lstrip())
            calls += [
                _as_call(x) for x in (found if isinstance(found, list) and found else [found])
            ]
        except (ValueError, RecursionError) as error:
            if not opener:
                return text, []
            calls.append(Call(_UNREADABLE, error=f"the call cannot be read: {error}"))
    return words, calls


def read_tags(schemas: Sequence[Mapping[str, Any]], text: str) -> tuple[str, list[Call]]:
    """`<function=name>`, as Qwen3.5 writes. Only its schema tells the text "7" from the number."""
    texts = {
        (schema["function"]["name"], name)
        for schema in schemas
        for name, about in schema["function"]["parameters"]["properties"].items()
        if about.get("type") == "string"
    }
    calls, found = [], list(_FUNCTION.finditer(text))
    for name, body, closed in (x.groups() for x in found):
        arguments = dict(_PARAMETER.findall(body))
        for key, value in arguments.items():
            with suppress(ValueError, RecursionError):
                spelt = value.lower() if value in ("True", "False") else value
                arguments[key] = value if (name, key) in texts else json.loads(spelt)
        calls.append(Call(name, arguments, "" if closed else "the call lacks its </function>"))
    return text[: found[0].start()] if found else text, calls


def read_by_template(
    tokenizer: Any, schemas: Sequence[object], text: str
) -> tuple[str, list[Call]]:
    """With the `response_template` that a tokenizer may bring."""
    try:
        message = tokenizer.parse_response(text, prefix="", tools=schemas)
        calls = [_as_call(x["function"]) for x in message.get("tool_calls") or ()]
    except Exception as error:
        return text, [Call(_UNREADABLE, error=f"the call cannot be read: {error}")]
    return message.get("content") or "", calls


def _as_call(found: object) -> Call:
    if not (isinstance(found, dict) and isinstance(name := found.get("name"), str)):
        raise ValueError("it must be an object with a name and arguments")
    arguments = found.get("arguments", found.get("parameters")) or {}
    if not isinstance(
        arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict
    ):
        raise ValueError("its arguments must be an object")
    return Call(name.encode(errors="replace").decode(), arguments)
