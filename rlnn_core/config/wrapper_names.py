"""A wrapper as a setting writes it: a name, and any arguments in brackets."""

import ast
import re
from typing import NamedTuple

from rlnn_core.config.references import anchored_function
from rlnn_core.errors import ConfigError

_CALL = re.compile(r"(.*?\w)\s*(\([^/\\]*\)|\(.*['\"].*\))?", re.DOTALL)


class NamedWrapper(NamedTuple):
    text: str
    name: str
    """A name in `gymnasium.wrappers`, or `module:Class`."""
    arguments: tuple[object, ...]
    options: dict[str, object]

    @classmethod
    def read(cls, text: str) -> "NamedWrapper":
        """Arguments are literals, and nothing is evaluated."""
        try:
            if (parts := _CALL.fullmatch(text.strip())) is None:
                raise ValueError(text)
            call = ast.parse(f"f{parts[2] or '()'}", mode="eval").body
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
                raise ValueError(text)
            arguments = tuple(map(_literal, call.args))
            options = {str(each.arg): _literal(each.value) for each in call.keywords}
        except (ValueError, SyntaxError, TypeError):
            raise ConfigError(
                f"wrappers: cannot read {text!r}; write a name, with any arguments as plain "
                "values, such as TimeLimit(max_episode_steps=100)"
            ) from None
        name = parts[1]
        if ":" not in name and "." in name:  # As the RL Zoo's files write it.
            name = ":".join(name.rsplit(".", 1))
        return cls(text, name, arguments, options)

    def anchored(self) -> str:
        """Its text, with any file as an absolute path."""
        return self.text.replace(self.name, anchored_function(self.name), 1)


def _literal(node: ast.expr) -> object:
    """The rest of a settings file spells these two in lower case."""
    if isinstance(node, ast.Name) and node.id in ("true", "false"):
        return node.id == "true"
    return ast.literal_eval(node)
