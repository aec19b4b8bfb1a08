"""The API and settings pages, made from the docstrings. It imports no framework."""

import enum
import inspect
import re
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from docstrings import Links, markdown, prose

import rlnn_conformance
import rlnn_core
from rlnn_core import api, bound_api, bound_learners, config, dataflow, learner_api
from rlnn_core.config.env_run import EnvRunConfig
from rlnn_core.config.help_text import meaning
from rlnn_core.config.settings import Settings, without_none

TOPICS = {
    "Advantages and returns": (
        "maths.advantages maths.returns maths.vtrace maths.groups maths.token_returns "
        "maths.whitening blocks.estimators blocks.group_estimator"
    ),
    "Policy losses": (
        "maths.policy_losses maths.surrogates maths.actor_losses maths.sampler "
        "maths.linear_losses blocks.policy_losses"
    ),
    "Value losses and targets": (
        "maths.value_losses maths.targets maths.distributional blocks.value_losses"
    ),
    "KL, preferences and distillation": "maths.kl maths.preferences maths.distillation",
    "Controllers": "blocks.coefficients blocks.entropy_tuner maths.entropy_targets",
    "Tokens": "maths.tokens maths.token_scores maths.linear_scores maths.bleu",
    "Distributions": "maths.distributions maths.discrete maths.squashed",
    "Arrays, records and protocols": (
        "tensor_data records protocols maths.reductions maths.metrics blocks.gradients "
        "arguments presets"
    ),
    "Networks": "control.networks",
    "Learners in environments": "control",
    "Language models": "language",
    "Memory RL": "memory_rl",
    "Dataflow graphs": "dataflow",
    "Loading settings": "config",
    "Engines and runtimes": "backends engine runtime",
    "Conformance": "rlnn_conformance",
    "Errors": "errors",
}
"""The modules of `rlnn_core` whose names each page holds. The first match counts."""

_WIDTH = 88


class Entry(NamedTuple):
    name: str
    member: Any
    package: str
    """Where users import it from. `rl` is any backend."""
    topic: str

    @property
    def path(self) -> str:
        return f"{self.package}.{self.name}"

    @property
    def anchor(self) -> str:
        return self.name if self.package == "rl" else self.path

    @property
    def page(self) -> str:
        if self.topic == "Settings":
            return f"settings/{self.name}.md"
        return f"api/{re.sub('[^a-z]+', '-', self.topic.lower())}.md"


@cache
def entries() -> list[Entry]:
    """Each public object once, under the first package that exports it."""
    homes = [(module, "rl") for module in (api, bound_api, bound_learners, learner_api)]
    homes += [(x, x.__name__) for x in (rlnn_core, config, dataflow, rlnn_conformance)]
    found: dict[int, Entry] = {}
    for module, package in homes:
        for name in module.__all__:
            member = getattr(module, name)
            is_alias = member.__name__ != name and member.__name__ in module.__all__
            if not is_alias:
                found.setdefault(id(member), Entry(name, member, package, _topic(name, member)))
    return sorted(found.values(), key=lambda entry: (entry.name.lower(), entry.name.istitle()))


def _topic(name: str, member: Any) -> str:
    if inspect.isclass(member) and issubclass(member, Settings):
        return "Settings"
    home = member.__module__.removeprefix("rlnn_core.")
    for topic, modules in TOPICS.items():
        if any(f"{home}.".startswith(f"{module}.") for module in modules.split()):
            return topic
    raise LookupError(f"{name} has no page in the reference; add {home} to TOPICS in {__file__}")


def pages() -> dict[str, str]:
    """The Markdown of each page, by its path."""
    made = {"api/index.md": _index(), "settings/index.md": _settings_index()}
    for topic in TOPICS:
        own = [entry for entry in entries() if entry.topic == topic]
        made[own[0].page] = "\n\n".join([f"# {topic}", *map(_section, own)])
    return made | {x.page: _settings_page(x) for x in entries() if x.topic == "Settings"}


@cache
def _links() -> Links:
    last_wins = sorted(entries(), key=lambda entry: entry.package == "rl")
    return {entry.name: _address(entry) for entry in last_wins}


def _address(entry: Entry) -> str:
    return f"../{entry.page}#{entry.anchor}"


def _links_for(member: Any) -> Links:
    """In a docstring, an argument's name means that argument, even if a function shares it."""
    arguments = [*_parameters(member), member.__name__]
    return {name: address for name, address in _links().items() if name not in arguments}


def _parameters(member: Any) -> list[str]:
    try:
        return list(inspect.signature(member).parameters)
    except ValueError:  # An exception's constructor is built in.
        return []


def _docstring(member: Any) -> str:
    return (inspect.getdoc(member) or "").partition("\nSettings:\n")[0]


def _index() -> str:
    parts = [
        "# API",
        "`rl` stands for `rlnn_torch`, `rlnn_jax` or `rlnn_mlx`, which export the same names. "
        "In a signature, `A` is the type of array that you pass in. "
        "[Backends](../backends.md) has the rules that every function follows.",
        "`rl.ENGINE` is the backend's [`BaseEngine`](engines-and-runtimes.md#rlnn_core.BaseEngine)"
        ". The learners' configs are under [Settings](../settings/index.md), and "
        "[Embedding](../embedding.md) covers the adapters for other libraries.",
    ]
    for topic in TOPICS:
        own = [entry for entry in entries() if entry.topic == topic]
        parts += [f"## {topic}", ", ".join(f"[`{x.anchor}`]({_address(x)})" for x in own)]
    return "\n\n".join(parts)


def _section(entry: Entry) -> str:
    member = entry.member
    parts = [f"## `{entry.anchor}` {{#{entry.anchor}}}", _declaration(entry)]
    parts.append(markdown(_docstring(member), _links_for(member)))
    for name, method in _methods(member) if inspect.isclass(member) else ():
        anchor = f"{entry.anchor}.{name.strip('_')}"  # Markdown would make __call__ bold.
        parts.append(f"### `{entry.name}.{name}` {{#{anchor}}}")
        if not isinstance(method, property):
            parts.append(_code(_signature(name, method)))
        links = _links() if isinstance(method, property) else _links_for(method)
        parts.append(markdown(_method_docstring(entry, name), links))
    return "\n\n".join(parts)


def _method_docstring(entry: Entry, name: str) -> str:
    """Its own or a base's, or else that of the protocol that the class is named after."""
    twins = [x.member for x in entries() if x.name == entry.name.removeprefix("Base")]
    members = (vars(kind).get(name) for own in (entry.member, *twins) for kind in own.__mro__)
    return inspect.cleandoc(next((x.__doc__ for x in members if x and x.__doc__), ""))


def _declaration(entry: Entry) -> str:
    member = entry.member
    if inspect.isclass(member) and issubclass(member, enum.Enum):
        return _code("\n".join(f"{entry.path}.{choice.name}" for choice in member))
    if inspect.isclass(member) and issubclass(member, Exception):
        return _code(f"class {entry.path}({', '.join(x.__name__ for x in member.__bases__)})")
    if getattr(member, "_is_protocol", False):
        attributes = {k: x for kind in member.__mro__ for k, x in _annotations(kind).items()}
        lines = [f"    {name}: {_type(kind)}" for name, kind in attributes.items()]
        return _code("\n".join([f"class {entry.path}(Protocol)", *lines]))
    return _code("class " * inspect.isclass(member) + _signature(entry.path, member))


def _annotations(kind: type) -> dict[str, object]:
    return {k: x for k, x in inspect.get_annotations(kind).items() if not k.startswith("_")}


def _methods(kind: type) -> Iterator[tuple[str, Any]]:
    """Its public methods and properties, and those that it inherits from rlnn's classes."""
    owners = [base for base in kind.__mro__ if base.__module__.startswith("rlnn_")]
    for name in dict.fromkeys(name for base in owners for name in vars(base)):
        member = getattr(kind, name, None)
        is_public = not name.startswith("_") or name == "__call__"
        if is_public and (inspect.isroutine(member) or isinstance(member, property)):
            yield name, member


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


def _type(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text)
    text = re.sub(r"Optional\[(.*)\]", r"\1 | None", text)
    text = re.sub(r"Union\[([^\[\]]*)\]", lambda x: x[1].replace(", ", " | "), text)
    text = text.replace("NoneType", "None")
    text = re.sub(r"\b(?:[a-z_]+\.)+(?=\w)|~", "", text)
    return text.replace("ndarray[tuple[Any, ...], dtype[Any]]", "ndarray")


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _signature(name: str, member: Any) -> str:
    signature, parts = inspect.signature(member), []
    for parameter in signature.parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        if parameter.annotation is not parameter.empty:
            parameter = parameter.replace(annotation=_Verbatim(_type(parameter.annotation)))
        if parameter.default is not parameter.empty and hasattr(parameter.default, "__name__"):
            parameter = parameter.replace(default=_Verbatim(parameter.default.__name__))
        parts.append(parameter)
    shown = [str(parameter) for parameter in parts]
    kinds = [parameter.kind for parameter in parts]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        shown.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    if count := kinds.count(inspect.Parameter.POSITIONAL_ONLY):
        shown.insert(count, "/")
    says_result = signature.return_annotation is not signature.empty and not inspect.isclass(member)
    result = f" -> {_type(signature.return_annotation)}" if says_result else ""
    if len(line := f"{name}({', '.join(shown)}){result}") <= _WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {x}," for x in shown), f"){result}"])


def _settings_index() -> str:
    configs = [entry for entry in entries() if entry.topic == "Settings"]
    summaries = (_docstring(x.member).partition("\n\n")[0] for x in configs)
    rows = [
        f"| [`{x.name}`]({_address(x)}) | {prose(summary, _links())} |"
        for x, summary in zip(configs, summaries, strict=True)
    ]
    return "\n\n".join(
        [
            "# Settings",
            "A setting has one name in Python, in a TOML file and as `key=value` on the command "
            "line. Defaults are shown as Python values. [Runs](../runs.md#settings) says which "
            "source wins.",
            "\n".join(["| Config | What it holds |", "|---|---|", *rows]),
            "## A run in an environment",
            "`rlnn train ppo`, `sac`, `td3` and `dqn` take these as well as their learner's "
            "settings.",
            _settings_table(EnvRunConfig),
        ]
    )


def _settings_page(entry: Entry) -> str:
    about = markdown(_docstring(entry.member), _links_for(entry.member))
    title = f"# {entry.name} {{#{entry.anchor}}}"
    return "\n\n".join([title, about, _settings_table(entry.member)])


def _settings_table(kind: type[Settings]) -> str:
    rows = [
        f"| `{x.name}` {{#{x.name}}} | {_default(x)} | {_help(kind, x)} |"
        for x in sorted(fields(kind), key=lambda setting: setting.name)
    ]
    table = "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows])
    return f'<div class="settings" markdown>\n\n{table}\n\n</div>'


def _default(setting: Field[Any]) -> str:
    value = setting.default_factory() if setting.default is MISSING else setting.default
    if is_dataclass(value):
        return f"[`{type(value).__name__}()`]({_links()[type(value).__name__]})"
    return f"`{value!r}`"


def _help(kind: type[Settings], setting: Field[Any]) -> str:
    names = {x.name for x in fields(kind)}
    links = {name: address for name, address in _links().items() if name[0].isupper()}
    text = prose(meaning(kind, setting.name), links | {name: f"#{name}" for name in names})
    inner, _ = without_none(setting.type)
    if get_origin(inner) is Literal:
        return f"{text} One of {', '.join(f'`{choice!r}`' for choice in get_args(inner))}."
    text += f" Type: `{_type(inner)}`."
    allowed = setting.metadata.get("allowed")
    return f"{text} Allowed: {prose(allowed.wording, {})}." if allowed else text
