"""The tools and the environments that a learner was given."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.references import find_function
from rlnn_core.errors import ArgumentTypeError, ConfigError, DataError, require_extra, suggestion
from rlnn_core.language.agents.runner import Runner
from rlnn_core.language.data.examples import Example

Tool: TypeAlias = Callable[..., Any]
"""A function with type hints and a Google-style docstring, which the model is shown."""
Factories: TypeAlias = Callable[[], Any] | Mapping[str, Callable[[], Any]]
"""What makes an environment, or several by the names in the data's `environment` column."""
Schema: TypeAlias = dict[str, Any]

ENVIRONMENT = "environment"
_NOT_TOOLS = ("reset", "get_reward")


class Kind(NamedTuple):
    """What is known of one factory's environments."""

    methods: tuple[str, ...]
    """Those that are tools."""
    schemas: list[Schema]
    is_text: bool
    """Whether each of the model's turns goes to `step`."""
    gives_rewards: bool


class Toolkit:
    """Environments are made as they are needed, and used again in later updates."""

    def __init__(
        self,
        config: LanguageConfig,
        tools: Sequence[Tool] | None = None,
        factories: Factories | None = None,
    ) -> None:
        if tools is None:
            tools = [find_function("tools", name) for name in config.tools]
        if factories is None and config.environment_factory:
            factories = find_function("environment_factory", config.environment_factory)
        if not (isinstance(tools, list | tuple) and all(map(callable, tools))):
            raise ArgumentTypeError(f"tools must be a list of functions, got {tools!r:.60}")
        self.runner, self._schemas = Runner(config.tool_timeout), [_schema(x) for x in tools]
        self._tools = {
            x["function"]["name"]: tool for x, tool in zip(self._schemas, tools, strict=True)
        }
        self.chooses = isinstance(factories, Mapping)
        self._factories: dict[str | None, Callable[[], Any]] = (
            {name: factories[name] for name in factories}
            if isinstance(factories, Mapping)
            else {None: factories}
            if factories
            else {}
        )
        self._free: dict[str | None, list[Any]] = defaultdict(list)
        self._lent: list[list[tuple[str | None, Any]]] = [[]]
        """By round."""
        self.kinds = {name: self._kind(name) for name in self._factories}
        for schemas in self.all_schemas():
            names = [x["function"]["name"] for x in schemas]
            if twice := next((x for x in names if names.count(x) > 1), None):
                raise ConfigError(f"tools: two are called {twice}; rename one")
        for name in ("max_turns", "tool_timeout"):
            if not self and getattr(config, name) != getattr(LanguageConfig, name):
                raise ConfigError(f"{name} needs tools or an environment_factory")

    def __bool__(self) -> bool:
        return bool(self._tools or self._factories)

    def __getstate__(self) -> dict[str, object]:
        """A worker makes its own environments."""
        return {**vars(self), "_free": defaultdict(list), "_lent": [[]]}

    @property
    def gives_rewards(self) -> bool:
        return any(kind.gives_rewards for kind in self.kinds.values())

    def all_schemas(self) -> list[list[Schema]]:
        return [self._schemas + x.schemas for x in self.kinds.values()] or [self._schemas]

    def name_for(self, example: Example) -> str | None:
        name = example.columns.get(ENVIRONMENT) if self.chooses else None
        if self.chooses and name not in self.kinds:
            hint = suggestion(str(name), list(map(str, self.kinds)))
            raise DataError(f"{example.place}: its {ENVIRONMENT} is {name!r}; {hint}")
        return name  # type: ignore[return-value]

    def shown_to(self, example: Example) -> Example:
        """With its tools' schemas, for the chat template, in place of any that its row has."""
        kind = self.kinds.get(self.name_for(example))
        schemas = self._schemas + (kind.schemas if kind else [])
        return (
            example._replace(columns={**example.columns, "tools": schemas}) if schemas else example
        )

    def tools_of(self, name: str | None, environment: object) -> dict[str, Tool]:
        methods = self.kinds[name].methods if name in self.kinds else ()
        return self._tools | {method: getattr(environment, method) for method in methods}

    def borrow(self, name: str | None) -> Any:
        """An environment that no other episode has until `take_back`."""
        environment = self._free[name].pop() if self._free[name] else self._made(name)
        self._lent[-1].append((name, environment))
        return environment

    def discard(self, environment: object) -> None:
        """A call that hung may yet change it."""
        self._lent = [[x for x in own if x[1] is not environment] for own in self._lent]

    def take_back(self, sparing: int = 0) -> None:
        """Those of all but so many latest rounds. A new round begins."""
        while len(self._lent) > sparing:
            for name, environment in reversed(self._lent.pop(0)):
                self._free[name].append(environment)
        self._lent.append([])

    def close(self) -> None:
        """Only a text environment is closed, since another's `close` would be a tool."""
        self.take_back()
        for name, environments in self._free.items():
            for each in environments if self.kinds[name].is_text else ():
                with suppress(Exception):
                    self.runner.start(each.close)()
        self._free.clear()
        self.runner.close()

    def _made(self, name: str | None) -> Any:
        if not callable(factory := self._factories[name]):
            raise ArgumentTypeError(
                f"environment_factory must be a class or a function, got {factory!r:.60}"
            )
        try:
            return self.runner.start(partial(factory), limited=False)()
        except Exception as error:
            raise ConfigError(f"environment_factory raised {error!r}") from error

    def _kind(self, name: str | None) -> Kind:
        self._free[name].append(one := self._made(name))
        if not callable(getattr(one, "reset", None)):
            raise ConfigError(
                f"environment_factory made a {type(one).__name__}, which has no reset"
            )
        if _steps_on_text(one):
            return Kind((), [], is_text=True, gives_rewards=True)
        public = (x for x, _ in inspect.getmembers(type(one), inspect.isfunction) if x[0] != "_")
        methods = tuple(x for x in public if x not in _NOT_TOOLS)
        schemas = [_schema(getattr(one, method)) for method in methods]
        return Kind(methods, schemas, is_text=False, gives_rewards=hasattr(one, "get_reward"))


def _steps_on_text(environment: Any) -> bool:
    """In TRL `step` is a tool like any other, so it is one here too if it is written as one."""
    if not callable(step := getattr(environment, "step", None)):
        return False
    if "tuple" in str(inspect.signature(step).return_annotation).lower():
        return True
    try:
        _schema(step)
    except ConfigError:
        return True
    return False


def _schema(tool: Tool) -> Schema:
    require_extra("llm", "transformers")
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise ConfigError(
            f"the tool {getattr(tool, '__name__', tool)} needs type hints, and a docstring with a "
            f"line under Args: for each argument. {error}"
        ) from error
