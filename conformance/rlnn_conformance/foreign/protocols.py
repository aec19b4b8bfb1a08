"""Checking an implementation of a protocol, which promises less than rlnn's own classes do."""

import copy
import inspect
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_conformance.spec import Spec, Trait, traits
from rlnn_conformance.specs import SPECS
from rlnn_conformance.specs.controllers import split_settings
from rlnn_core import ArgumentTypeError, Trajectory

NAMES = ("AdvantageEstimator", "PolicyLoss", "ValueLoss", "EntropyTuner")
_CALL_OPTIONS = ("denominator", "weights", "ref_log_probs")


def spec_for(name: str, given: Any) -> Spec:
    """A spec with no formula: its oracle gives only the outputs' shapes."""
    if inspect.isclass(given):
        raise ArgumentTypeError(f"to check the protocol {name}, pass an instance and not its class")
    if name == "EntropyTuner":
        return SPECS[name]
    if name == "AdvantageEstimator":
        return _estimator(
            tuple(getattr(given, "requires", ("values", "next_values", "terminated")))
        )
    arrays = {"PolicyLoss": ("log_probs", "old_log_probs", "advantages")}.get(name) or (
        "values",
        "old_values",
        "returns",
    )

    def draw(source: Draw) -> Case:
        first = source.log_probs(source.shape())
        drawn = (first, source.near(first), source.reals(first.shape), source.mask(first.shape))
        return dict(zip((*arrays, "mask"), drawn, strict=True))

    return Spec(
        name,
        name,
        draw,
        lambda **case: np.zeros(()),
        ("loss",),
        arrays[:1],
        traits("mask"),
        shows_nan=(arrays[0], arrays[2]),
        as_function=lambda loss, **case: loss(*(case[k] for k in (*arrays, "mask"))).value,
        log_ratio="log_probs" if name == "PolicyLoss" else None,
    )


def _estimator(requires: tuple[str, ...]) -> Spec:
    def draw(source: Draw) -> Case:
        shape = source.shape()
        case = {
            name: source.reals(shape) for name in ("rewards", "values", "next_values", "log_ratios")
        }
        case |= {"terminated": source.flags(shape), "truncated": source.flags(shape)}
        case |= {"baselines": source.reals(shape[:1]), "group_ids": source.integers(shape[:1], 2)}
        wanted = {"rewards", *requires, *(["truncated"] if "terminated" in requires else [])}
        return {**{k: x for k, x in case.items() if k in wanted}, "mask": source.mask(shape)}

    episodic: list[Trait] = ["episodes"] if "terminated" in requires else []
    return Spec(
        "AdvantageEstimator",
        "AdvantageEstimator",
        draw,
        lambda rewards, **case: (np.zeros(rewards.shape),) * 2,
        ("advantages", "returns"),
        traits=traits("mask", *episodic),
        shows_nan=() if "group_ids" in requires else ("rewards",),
        as_function=lambda estimator, **case: estimator(Trajectory(**case)),
    )


def without_extras(spec: Spec) -> Spec:
    """The spec on what its protocol promises: no particular metrics, and no pure `step`."""
    if spec.name == "EntropyTuner":
        return replace(spec, as_function=_two_updates)
    if not spec.metrics:
        return spec

    def call(target: Any, **case: Any) -> Any:
        return spec.as_function(target, **case)[0]  # type: ignore[misc]

    return replace(spec.first_output(), as_function=call)


def lacking_in_call(name: str, given: Any) -> tuple[str, ...]:
    """The optional arrays that a loss class's `__call__` does not take."""
    if not (name.endswith("Loss") and callable(given)):
        return ()
    call = given.__call__ if inspect.isclass(given) else given
    theirs = inspect.signature(call).parameters
    if any(each.kind is each.VAR_KEYWORD for each in theirs.values()):
        return ()
    drawn = {key for case in SPECS[name].samples for key in case}
    return tuple(key for key in _CALL_OPTIONS if key in drawn and key not in theirs)


def _two_updates(cls: Any, **case: Any) -> tuple[float, float]:
    settings, rest = split_settings(case)
    tuner = cls(**settings)
    tuner.update(case["first"], *rest)
    loss = tuner.update(case["second"], *rest)
    return math.log(tuner.alpha()), loss


@promise()
def alpha_moves_towards_the_target(subject: Subject, draw: Draw) -> None:
    """α stays positive, rises while the entropy is below its target, and falls while above."""
    log_probs, target = draw.reals(draw.shape()), draw.choice(-2.5, 2.5)
    tuner = copy.deepcopy(subject.target)
    before = tuner.alpha()
    tuner.update(subject.array(log_probs), target)
    if not (tuner.alpha() > before if target > 0 else 0 < tuner.alpha() < before):
        case = {"log_probs": log_probs, "target_entropy": target}
        side = "above" if target > 0 else "between 0 and"
        raise Violation("α went the wrong way", case, tuner.alpha(), f"{side} {before}")


@promise(share=0)
def a_nan_does_not_spoil_alpha(subject: Subject, draw: Draw) -> None:
    """After a NaN, whether it is refused or not, α is still a number."""
    tuner = copy.deepcopy(subject.target)
    with suppress(ValueError, ArithmeticError):
        tuner.update(subject.array(np.full((3, 3), math.nan)), -1.0)
    if not math.isfinite(tuner.alpha()):
        raise Violation("α is lost", {"log_probs": "all NaN"}, tuner.alpha(), "its last value")


TUNER_PROPERTIES = (alpha_moves_towards_the_target, a_nan_does_not_spoil_alpha)
