"""A clamp that a function has and rlnn's does not, such as `clamp(rewards, -10, 10)`."""

import math
import re
from dataclasses import dataclass
from typing import Any

from rlnn_conformance.foreign.variants import Oracle, outputs_of
from rlnn_conformance.oracle.balls import maximum, minimum
from rlnn_conformance.oracle.kl import BOUND
from rlnn_conformance.spec import Spec
from rlnn_core import ArgumentValueError
from rlnn_core.errors import suggestion

LOG_RATIO = "log_ratio"
_CAPS = {"token_loss": "loss_cap", "token_kl": "cap"}
"""What may be capped before a reduction, and the oracle's option for it."""
_WRITTEN = re.compile(r"(clamp|cap)\((.*)\)")


class _Limits(float):
    """The oracle holds a log-ratio to [−bound, bound]. This bound's negative is its lower limit."""

    low: float

    def __neg__(self) -> float:
        return self.low


@dataclass(frozen=True)
class Bound:
    name: str
    """Of an input, of an output, or one of `inner_names`."""
    low: float
    high: float

    def __str__(self) -> str:
        if self.low == -math.inf:
            return f"cap({self.name}, {self.high:g})"
        return f"clamp({self.name}, {self.low:g}, {self.high:g})"

    @property
    def meaning(self) -> str:
        return f"it holds {self.name} to [{self.low:g}, {self.high:g}]"

    def __call__(self, oracle: Oracle, spec: Spec) -> Oracle:
        def bounded(**case: Any) -> Any:
            if self.name == LOG_RATIO:
                limits = _Limits(min(self.high, BOUND))
                limits.low = max(self.low, -BOUND)
                return oracle(**case | {"bound": limits})
            if self.name in _CAPS:
                return oracle(**case | {_CAPS[self.name]: self.high})
            if self.name in spec.floats:
                return oracle(
                    **{k: self._held(x) if k == self.name else x for k, x in case.items()}
                )
            outputs = zip(spec.outputs, outputs_of(oracle(**case)), strict=False)
            return tuple(self._held(x) if k == self.name else x for k, x in outputs)

        return bounded

    def _held(self, x: Any) -> Any:
        x = x if self.low == -math.inf else maximum(x, self.low)
        return x if self.high == math.inf else minimum(x, self.high)


def inner_names(spec: Spec) -> list[str]:
    """What may be bounded on the way from `spec`'s inputs to its outputs."""
    if spec.log_ratio not in ("log_probs", "old_log_probs"):
        return []
    if spec.name == "reference_kl_penalty":
        return [LOG_RATIO, "token_kl"]
    return [LOG_RATIO, "token_loss"] if spec.family == "PolicyLoss" else [LOG_RATIO]


def is_bound(text: object) -> bool:
    return isinstance(text, str) and bool(_WRITTEN.fullmatch(text))


def parse(text: str, spec: Spec) -> Bound:
    kind, _, inside = text[:-1].partition("(")
    name, *limits = (part.strip() for part in inside.split(","))
    try:
        low, high = [-math.inf] * (kind == "cap") + [float(limit) for limit in limits]
    except ValueError:
        low = high = math.nan
    if not low < high or (name in _CAPS and low != -math.inf):
        raise ArgumentValueError(
            f"convention {text!r} must be clamp(name, low, high) with low < high, or "
            f"cap(name, high), which is all that {' and '.join(_CAPS)} take"
        )
    known = [*sorted(spec.floats), *spec.outputs, *inner_names(spec)]
    if name not in known:
        raise ArgumentValueError(
            f"convention {text!r} bounds nothing of {spec.name}'s; {suggestion(name, known)}"
        )
    return Bound(name, low, high)
