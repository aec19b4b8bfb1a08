"""Telling which conventions a function follows.

Each candidate is first screened against examples that the function has already been run on. Only
one that fits them all is checked in full, and an example that refutes it screens those after it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, combinations
from typing import TypeAlias

from rlnn_conformance.foreign import conventions
from rlnn_conformance.foreign.bound_search import suspected
from rlnn_conformance.foreign.conventions import LAYOUTS, WHITENED, Declared
from rlnn_conformance.foreign.dialect import UNMASKED_OUTPUTS
from rlnn_conformance.foreign.subject import ForeignSubject
from rlnn_conformance.foreign.witnesses import Witness, agrees, under, witness
from rlnn_conformance.inputs.degenerate import degeneracy
from rlnn_conformance.properties.gradients import gradients_match_oracle
from rlnn_conformance.properties.values import values_match_oracle
from rlnn_conformance.running import runner
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.real_inputs import replayed
from rlnn_conformance.running.report import Result
from rlnn_conformance.running.verdicts import Gravity, weigh
from rlnn_conformance.running.violation import Violation
from rlnn_conformance.specs import SPECS
from rlnn_core import RlnnError
from rlnn_core.presets import PRESETS

Names: TypeAlias = tuple[str, ...]

_JUDGES = (values_match_oracle, gradients_match_oracle)
_LARGEST_GROUP = 3
_FIRST_WITNESSES = 16
_MOST_FULL_CHECKS = 6
# Elements that screening may give the oracle, where only a large example tells candidates apart.
_MOST_SCREENED = 3_000_000
_SPREADS = ((), ("eps_on_std",), ("ddof=1",), ("ddof=1", "eps_on_std"))
_DEGENERATE = "an empty row, a lone value or a group of one"


class ConventionSearch:
    def __init__(
        self,
        subject: ForeignSubject,
        make: Callable[[Declared], ForeignSubject],
        declared: Declared,
        examples: int,
        seed: int,
    ) -> None:
        self._make, self._declared = make, conventions.listed(declared)
        self._examples, self._seed = examples, seed
        self._spec = SPECS[subject.spec.name]
        self._subjects: dict[Names, ForeignSubject] = {(): subject}
        self._witnesses: dict[Names, list[Witness]] = {}
        self._full_checks = self._screened = 0
        self._right_when_small: Names | None = None

    def explain(self, failures: Sequence[Result]) -> tuple[Names, str]:
        """The simplest conventions under which values and gradients are right, and a note."""
        subject = self._subjects[()]
        faults = [found for result in failures if (found := _replay(subject, result))]
        if faults and all(fault.__cause__ for fault, _ in faults):
            return (), "Its values are not all known, since it raises."
        if not faults:
            return (), "Its values are right, apart from the failures at edges that follow."
        for fault, result in faults:
            self._remember((), fault, of_gradients=result.level == "gradients")
        if all(runner.is_real(result.draws) for _, result in faults):
            self._right_when_small = ()
        for ordinary in (False, True):
            for names in chain(self._candidates(ordinary), self._with_a_number()):
                if self._fits(names, ordinary) and self._holds(names, ordinary):
                    return names, self._describe(names, ordinary)
        if names := self._right_when_small or ():
            return names, self._describe(names, False, "On small inputs it is right")
        return (), "No known convention explains its values."

    def _candidates(self, ordinary: bool) -> Iterator[Names]:
        if ordinary:
            yield ()
        lacks = self._subjects[()].lacks
        fitting = [
            convention
            for convention in conventions.bearing_on(self._spec)
            if convention.name not in self._declared
            and not (convention.name == UNMASKED_OUTPUTS and "mask" in lacks)
            and not convention.options.keys() & self._subjects[()].target.stand_ins.keys()
        ]
        if WHITENED in (convention.name for convention in fitting):
            yield from ((WHITENED, *spread) for spread in _SPREADS)
        for size in range(1, _LARGEST_GROUP + 1):
            for group in combinations(fitting, size):
                options = [name for convention in group for name in convention.options]
                if len(set(options)) == len(options):
                    yield tuple(convention.name for convention in group)
        yield from ((name,) for name in PRESETS if conventions.preset_options(name, self._spec))

    def _with_a_number(self) -> Iterator[Names]:
        """A bound or a length, alone and beside the conventions that explain the small inputs."""
        for name in suspected(self._subjects[()], self._seen(())):
            yield from (
                (*names, name) for names in dict.fromkeys(((), self._right_when_small or ()))
            )

    def _layout_of(self, names: Names) -> Names:
        presets = [name for name in names if name in PRESETS]
        return tuple(presets or (name for name in names if name in LAYOUTS))

    def _subject(self, names: Names) -> ForeignSubject:
        if names not in self._subjects:
            self._subjects[names] = self._make([*self._declared, *names])
        return self._subjects[names]

    def _seen(self, layout: Names) -> list[Witness]:
        if layout not in self._witnesses:
            subject = self._subject(layout)
            found = (witness(subject, case) for case in subject.spec.samples[:_FIRST_WITNESSES])
            self._witnesses[layout] = [each for each in found if each is not None]
        return self._witnesses[layout]

    def _remember(self, layout: Names, fault: Violation, *, of_gradients: bool) -> None:
        found = fault.case and witness(self._subject(layout), fault.case, of_gradients=of_gradients)
        if found:
            self._seen(layout).append(found)
            self._seen(layout).sort(
                key=lambda each: (each.size.bit_length() // 8, each.of_gradients)
            )

    def _fits(self, names: Names, ordinary: bool) -> bool:
        layout = self._layout_of(names)
        try:
            subject, seen = self._subject(layout), self._seen(layout)
            spec = under(subject, conventions.resolve([*self._declared, *names], self._spec))
        except RlnnError:
            return False
        for each in seen:
            if each.ordinary or not ordinary:
                self._screened += each.size
                if self._screened > _MOST_SCREENED + each.size or not agrees(subject, spec, each):
                    return False
        return bool(seen)

    def _holds(self, names: Names, ordinary: bool) -> bool:
        """The full check, in which a NaN at an edge is no evidence against a formula."""
        self._full_checks += 1
        if self._full_checks > _MOST_FULL_CHECKS:
            return False
        subject = self._subject(names)

        def overlooks(check: Check, violation: Violation) -> bool:
            at_an_edge = weigh(check, violation).gravity < Gravity.FAULT
            return at_an_edge or (ordinary and bool(degeneracy(self._spec, violation.case or {})))

        for check in (Check(prop, subject) for prop in _JUDGES):
            if not check.prop.applies(subject.spec) or check.unavailable():
                continue
            search = runner.Search(check, enough=Gravity.FAULT, overlooks=partial(overlooks, check))
            if (fault := search.run(self._examples, self._seed)) is not None:
                of_gradients = check.prop is gradients_match_oracle
                self._remember(self._layout_of(names), fault, of_gradients=of_gradients)
                if runner.is_real(fault.draws) and self._right_when_small is None:
                    self._right_when_small = names
                return False
            if not search.ranges:
                return False
        return True

    def _describe(self, names: Names, ordinary: bool, verdict: str = "It is right") -> str:
        verdict = "On ordinary inputs it is right" if ordinary else verdict
        if not names:
            return f"{verdict}: what fails is {_DEGENERATE}."
        return "\n".join(
            [
                f"{verdict} under another convention:",
                *conventions.describe(names, self._spec),
                f"If that is meant, pass convention={[*self._declared, *names]}.",
            ]
        )


def _replay(subject: ForeignSubject, result: Result) -> tuple[Violation, Result] | None:
    """The violation behind `result`, unless it is a lighter one, which no formula explains."""
    (check,) = (Check(prop, subject) for prop in _JUDGES if result.check.endswith(prop.name))
    try:
        runner.attempt(check, replayed(result.draws))
    except Violation as violation:
        if weigh(check, violation).gravity is Gravity.FAULT:
            return violation, result
    return None
