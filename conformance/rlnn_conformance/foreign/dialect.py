"""Everything that a declaration says about a function."""

from dataclasses import dataclass, field, replace
from typing import Any

from rlnn_conformance.foreign.variants import Variant
from rlnn_conformance.spec import Spec

UNMASKED_OUTPUTS = "unmasked_outputs"
RETURNS_FIRST = "returns_first"
NONEMPTY_MASK = "nonempty_mask"
NO_SINGLETONS = "no_singletons"
FINITE_LOGITS = "finite_logits"


@dataclass(frozen=True)
class Dialect:
    options: dict[str, Any] = field(default_factory=dict)
    """Of the rlnn function itself."""
    manners: frozenset[str] = frozenset()
    """The conventions that say how it is called and read, and leave the formula alone."""
    variants: tuple[Variant, ...] = ()
    """Changes to the formula that no option makes, the innermost first."""
    waives: frozenset[str] = frozenset()
    """The promises that its formula breaks by design."""

    @property
    def changes_the_formula(self) -> bool:
        return bool(self.options or self.variants)

    def applied_to(self, spec: Spec) -> Spec:
        """`spec` with this dialect's formula as its oracle."""
        oracle = spec.oracle
        for variant in self.variants:
            oracle = variant(oracle, spec)
        return replace(spec, oracle=oracle, convention=self.options)
