"""The names that rlnn takes from an engine's `xp`."""

from rlnn_conformance.inputs.strategies import Draw
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.origins import chain_of
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_core import BaseEngine

CAUSE = "xp lacks a name that rlnn uses"
NAMES = (
    *("abs", "any", "arange", "argmax", "argsort", "asarray", "astype", "bool", "broadcast_to"),
    *(
        "ceil",
        "clip",
        "concat",
        "cos",
        "count_nonzero",
        "cumulative_sum",
        "exp",
        "expm1",
        "float32",
    ),
    *("full", "int32", "int64", "isdtype", "isnan", "log", "logaddexp", "logical_and"),
    *("logical_or", "matrix_transpose", "max", "maximum", "mean", "min", "minimum", "moveaxis"),
    *("ones_like", "permute_dims", "reshape", "result_type", "searchsorted", "sin", "sort"),
    *("sqrt", "square", "stack", "sum", "take", "take_along_axis", "tanh", "where", "zeros"),
    "zeros_like",
)
# An engine that brings its own member never reaches the default that uses the name.
_ONLY_IN_DEFAULTS = {"int64": "as_index"}


def missing_names(engine: BaseEngine) -> list[str]:
    spared = {name for name, member in _ONLY_IN_DEFAULTS.items() if engine.overrides(member)}
    return [name for name in NAMES if name not in spared and not hasattr(engine.xp, name)]


def is_to_blame(engine: BaseEngine, error: BaseException | None) -> bool:
    """Whether `error` comes from asking `xp` for one of the names that it lacks."""
    asked = [each for each in chain_of(error) if isinstance(each, AttributeError)]
    return bool(asked) and any(
        name in (each.name, str(each)) or repr(name) in str(each)
        for name in missing_names(engine)
        for each in asked
    )


@promise(share=0)
def has_every_name(subject: Subject, draw: Draw) -> None:
    """`xp` has every name of the array API standard that rlnn uses."""
    if missing := missing_names(subject.engine):
        raise Violation(f"xp has no {', '.join(missing)}")
