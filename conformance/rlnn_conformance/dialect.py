"""Everything that a declaration says about a function."""

from dataclasses import dataclass, field, replace
from typing import Any

from rlnn_conformance.spec import Spec

UNMASKED_OUTPUTS = "unmasked_outputs"
RETURNS_FIRST = "returns_first"
NONEMPTY_MASK = "nonempty_mask"


@dataclass(frozen=True)
class Dialect:
    options: dict[str, Any] = field(default_factory=dict)
    """Of the rlnn function itself."""
    manners: frozenset[str] = frozenset()
    """The conventions that say how it is called and read, and leave the formula alone."""

    @property
    def changes_the_formula(self) -> bool:
        return bool(self.options)

    def applied_to(self, spec: Spec) -> Spec:
        """`spec` with this dialect's formula as its oracle."""
        return replace(spec, convention=self.options)
