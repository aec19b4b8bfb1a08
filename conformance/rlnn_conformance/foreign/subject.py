"""Someone's own function or class, as a subject."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

import rlnn_core
from rlnn_conformance.blocks import BLOCKS
from rlnn_conformance.foreign import conventions, protocols
from rlnn_conformance.foreign.cases import narrowed
from rlnn_conformance.foreign.dialect import RETURNS_FIRST, UNMASKED_OUTPUTS, Dialect
from rlnn_conformance.foreign.signatures import Translation
from rlnn_conformance.inputs.strategies import Case, arrays_of
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.properties import PROPERTIES
from rlnn_conformance.running.backend import Backend
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.specs import SPECS
from rlnn_core import ArgumentTypeError, ArgumentValueError
from rlnn_core.arrays import Array
from rlnn_core.engine.registry import preferring
from rlnn_core.errors import suggestion

_PROBES = 8
_ACROSS_AN_END = ("joined_episodes_equal_separate", "nan_stays_in_its_episode")


@dataclass(frozen=True)
class ForeignSubject(Subject):
    dialect: Dialect = field(default_factory=Dialect)
    numeric_flags: bool = False
    """Masks and flags are given as 0/1 floats, for a function that cannot take bools."""
    row_by_row: bool = False
    """It is called once for each row, as it takes a single trajectory."""
    time_first: bool = False
    last_value: bool = False
    """Of `next_values`, it is given only each row's last."""
    needs_mask: bool = False
    any_formula: bool = False
    notes: tuple[str, ...] = ()

    def array(self, x: Table, dtype: str = "float32") -> Array:
        return super().array(
            x.astype(float) if self.numeric_flags and x.dtype == bool else x, dtype
        )

    def call(self, arguments: Case) -> list[Array]:
        xp, mask = self.engine.xp, arguments.get("mask")
        if self.last_value:
            arguments = {**arguments, "next_values": self._last_value(arguments)}
        if self.needs_mask and mask is None and "terminated" in arguments:
            arguments = {**arguments, "mask": xp.ones_like(arguments["terminated"])}
        if self.row_by_row:
            outputs = self._row_by_row(arguments)
        else:
            turned = {name: self._turned(x) for name, x in arguments.items()}
            outputs = [self._turned(x) for x in self._outputs(turned)]
        if UNMASKED_OUTPUTS not in self.dialect.manners or mask is None:
            return outputs
        return [
            xp.where(mask != 0, x, xp.zeros_like(x)) if np.shape(x) == mask.shape else x
            for x in outputs
        ]

    def _outputs(self, arguments: Case) -> list[Array]:
        """Those that the spec has. Metrics beside them are left out."""
        outputs, wanted = super().call(arguments), self.spec.outputs
        if len(outputs) == 1 and (named := _by_name(outputs[0])):
            keys = [k for k in wanted if k in named] or [k for k in ("loss", "value") if k in named]
            outputs = [named[key] for key in keys or named]
        outputs = [x for x in outputs if x is not None and _by_name(x) is None]
        outputs = outputs[: len(wanted)]
        return outputs[::-1] if RETURNS_FIRST in self.dialect.manners else outputs

    def _row_by_row(self, arguments: Case) -> list[Array]:
        arrays = {name: x for name, x in arguments.items() if self.engine.owns(x)}
        first = next(iter(arrays.values()))
        rows = [
            self._outputs(arguments | {name: x[row, ...] for name, x in arrays.items()})
            for row in range(first.shape[0])
        ]
        stacked = [self.engine.xp.stack(list(column)) for column in zip(*rows, strict=True)]
        return stacked or [first] * len(self.spec.outputs)

    def _last_value(self, arguments: Case) -> Array:
        """The next value of each row's last counted step."""
        xp, axis = self.engine.xp, arguments.get("axis", -1)
        next_values = xp.moveaxis(arguments["next_values"], axis, -1)
        if arguments.get("mask") is None:
            return next_values[..., -1]
        counted = np.moveaxis(self.engine.to_numpy(arguments["mask"]) != 0, axis, -1)
        last = counted.shape[-1] - 1 - np.argmax(counted[..., ::-1], axis=-1, keepdims=True)
        return xp.take_along_axis(next_values, self.engine.from_numpy(last), axis=-1)[..., 0]

    def _turned(self, x: Any) -> Any:
        turns = self.time_first and self.engine.owns(x) and x.ndim == 2
        return self.engine.xp.permute_dims(x, (1, 0)) if turns else x


def _by_name(output: Any) -> Mapping[str, Any] | None:
    """The parts of a dict or a dataclass."""
    if is_dataclass(output):
        return {each.name: getattr(output, each.name) for each in fields(output)}
    return output if isinstance(output, Mapping) else None


def subject_of(
    fn: Any,
    name: str,
    backend: Backend,
    declared: conventions.Declared,
    names: Mapping[str, str] | None,
) -> ForeignSubject:
    if not callable(fn) and not hasattr(fn, "update"):
        raise ArgumentTypeError(f"fn must be a function, a class or an instance of one, got {fn!r}")
    if name in protocols.NAMES and not (name in SPECS and inspect.isclass(fn)):
        if declared is not None:
            raise ArgumentValueError(
                f"{name} is checked against no formula, so it has no convention"
            )
        spec = protocols.spec_for(name, fn)
        return _probed(ForeignSubject(spec, backend.engine, fn, foreign=True, any_formula=True))
    if name not in SPECS:
        hint = suggestion(str(name), [*SPECS, *protocols.NAMES])
        raise ArgumentValueError(f"unknown spec {name!r}; {hint}")
    spec = protocols.without_extras(SPECS[name])
    dialect = conventions.resolve(declared, spec)
    options = dict(dialect.options)
    original, maker = BLOCKS.get(name) or getattr(rlnn_core, name), fn
    if name in BLOCKS and not inspect.isclass(fn):
        # An instance's settings are fixed, and those that it shows are taken at their word.
        shown = {k: getattr(fn, k) for k in conventions.defaults_of(spec) if hasattr(fn, k)}
        options = {k: x for k, x in shown.items() if isinstance(x, (int, float, str))} | options
        maker = lambda: fn  # noqa: E731
    translation = Translation(original, maker, names or {})
    lacks = (*translation.lacks, *protocols.lacking_in_call(name, fn))
    if "ref_log_probs" in lacks:
        options = {k: x for k, x in options.items() if not k.startswith("kl_")}
    time_first = options.pop("axis", -1) == 0 and "axis" not in translation.stand_ins
    dialect, last_value = replace(dialect, options=options), translation.takes_last_value
    translation.stand_ins |= {k: x for k, x in options.items() if k in translation.stand_ins}
    notes = [f"It takes no {k}, so it was tested without." for k in lacks if k != "device"]
    notes += translation.notes + ["It was given each input's transpose."] * time_first
    notes += ["Of next_values, it was given only the last of each row."] * last_value
    hidden = (*lacks, "axis") if time_first else lacks
    subject = ForeignSubject(
        narrowed(spec, hidden, translation.insists_on, dialect, last_value=last_value),
        backend.engine,
        translation,
        foreign=True,
        lacks=lacks,
        dialect=dialect,
        time_first=time_first,
        last_value=last_value,
        needs_mask="mask" in translation.insists_on,
        notes=tuple(notes),
    )
    return _probed(subject)


def checks_of(subject: ForeignSubject) -> list[Check]:
    if subject.spec.name == "EntropyTuner" and subject.any_formula:
        return [Check(prop, subject) for prop in protocols.TUNER_PROPERTIES]
    return [
        Check(prop, subject)
        for prop in PROPERTIES
        if prop.foreign != "never"
        and (prop.any_formula or not subject.any_formula)
        and (subject.spec.name != "EntropyTuner" or prop.name == "values_match_oracle")
        and prop.applies(subject.spec)
        and prop.name not in (*_broken_by_design(subject), *subject.dialect.waives)
    ]


def _broken_by_design(subject: ForeignSubject) -> tuple[str, ...]:
    # With one last value, a truncated episode bootstraps from the step after it.
    return _ACROSS_AN_END if subject.last_value and "truncated" not in subject.lacks else ()


def _probed(subject: ForeignSubject) -> ForeignSubject:
    """Learns from a few calls whether it takes bools and batches, and how many outputs it gives."""
    cases = subject.spec.samples[:_PROBES]

    def output_counts(subject: ForeignSubject) -> list[int]:
        counts = []
        for case in cases:
            with preferring(subject.engine), np.errstate(all="ignore"), suppress(Exception):
                counts.append(len(subject.call(subject.native(case))))
        return counts

    def noting(subject: ForeignSubject, note: str, **changes: Any) -> ForeignSubject:
        return replace(subject, notes=(*subject.notes, note), **changes)

    def with_fitting_flags(subject: ForeignSubject) -> tuple[ForeignSubject, list[int]]:
        counts = output_counts(subject)
        flags = any(x.dtype == bool for case in cases for x in arrays_of(case).values())
        if len(counts) == len(cases) or not flags:
            return subject, counts
        note = "It cannot take bools, so masks and flags were given as 0/1 floats."
        more = output_counts(numeric := noting(subject, note, numeric_flags=True))
        return (numeric, more) if len(more) > len(counts) else (subject, counts)

    subject, counts = with_fitting_flags(subject)
    along_time = "scan" in subject.spec.traits and subject.spec.as_function is None
    if not counts and along_time and not any("axis" in case for case in cases):
        note = "It cannot take a batch, so it was called once for each row."
        by_rows, more = with_fitting_flags(noting(subject, note, row_by_row=True))
        subject, counts = (by_rows, more) if more else (subject, counts)
    if set(counts) == {1} and len(subject.spec.outputs) > 1:
        note = f"It gives one output, which was taken as {subject.spec.outputs[0]}."
        return noting(subject, note, spec=subject.spec.first_output())
    return subject
