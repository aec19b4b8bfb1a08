"""One promise, and how hard to try to break it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from rlnn_conformance.inputs.strategies import Draw
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.spec import Spec, Trait
from rlnn_core import BaseEngine

Level: TypeAlias = Literal["arrays", "gradients", "training"]
LEVELS: dict[Level, str | None] = {
    "arrays": None,
    "gradients": "value_and_grad",
    "training": "runtime",
}
"""Each level, lowest first, and the engine member that it needs."""

_USES = {"mask": ("mask",), "action_mask": ("action_mask",), "reduce": ("mask", "denominator")}

Body: TypeAlias = Callable[[Subject, Draw], None]
Lack: TypeAlias = Callable[[BaseEngine], str | None]


@dataclass(frozen=True)
class Property:
    """`body` is named for its promise, and its docstring states it."""

    body: Body
    level: Level
    share: float
    """Of the example budget. At 0 the body runs once."""
    shrinks: bool
    """False where each example is too slow for Hypothesis to search and shrink."""
    applies: Callable[[Spec], bool]
    lacks: Lack
    """What the engine lacks for this, beyond its level."""
    foreign: Literal["required", "advised", "never"]
    """For someone's own function: a fault, a hardening that it may do without, or not its job."""
    any_formula: bool
    """Whether it holds whatever the formula, so that it needs the oracle only for shapes."""
    uses: tuple[str, ...]
    """The optional arguments that it cannot do without."""
    real: float
    """Of the example budget, once more, for inputs of the sizes and values that training gives."""

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def promise(self) -> str:
        return " ".join((self.body.__doc__ or "").split("\n\n")[0].split())


@dataclass(frozen=True)
class Check:
    """One property of one subject."""

    prop: Property
    subject: Subject

    @property
    def id(self) -> str:
        return f"{self.subject.spec.name}.{self.prop.name}"

    def unavailable(self) -> str | None:
        """Why this cannot be run, if it cannot."""
        member = LEVELS[self.prop.level]
        if member is not None and not self.subject.engine.overrides(member):
            return f"the engine has no {member}"
        if missing := [name for name in self.prop.uses if name in self.subject.lacks]:
            return f"it takes no {missing[0]}"
        return self.prop.lacks(self.subject.engine)


def promise(
    *,
    level: Level = "arrays",
    share: float = 1.0,
    shrinks: bool = True,
    needs: Trait | None = None,
    when: Callable[[Spec], object] = lambda spec: True,
    lacks: Lack = lambda engine: None,
    foreign: Literal["required", "advised", "never"] = "required",
    any_formula: bool = False,
    real: float = 0.0,
) -> Callable[[Body], Property]:
    def applies(spec: Spec) -> bool:
        return bool(when(spec)) and (needs is None or needs in spec.traits)

    uses = _USES.get(needs or "", ())
    return lambda body: Property(
        body, level, share, shrinks, applies, lacks, foreign, any_formula, uses, real
    )


def without_member(member: str) -> Lack:
    return lambda engine: None if engine.overrides(member) else f"the engine has no {member}"


def properties_of(*modules: object) -> tuple[Property, ...]:
    return tuple(x for module in modules for x in vars(module).values() if isinstance(x, Property))
