"""What a run found."""

import json
import textwrap
from collections import Counter
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Literal, NamedTuple, TypeAlias

from rlnn_conformance.running.tested_range import Range, merged

Status: TypeAlias = Literal["passed", "failed", "warning", "skipped", "expected failure"]

FORMAT_VERSION = 1
SHOWN = 10
"""How many findings a report's text gives in full."""
_LEVELS = ("arrays", "gradients", "training")
_MOST_NAMED = 12
_WIDTH = 100
_UNTESTED = Range()


@dataclass(frozen=True)
class Result:
    """The outcome of one check.

    Attributes:
        check: Its id, which `select` takes.
        family: The group of formulas that its subject is in.
        level: `arrays`, `gradients` or `training`.
        promise: What it checks, in a sentence.
        status: `passed`, `failed`, `warning`, `skipped` or `expected failure`.
        message: What went wrong, with the input and both values; or why it was skipped or excused.
        draws: The choices that make its failing input again.
        snippet: Python that raises the same failure again.
        cause: Shared by the failures and warnings of one finding: a description, or a check's id.
        tested: The range of the inputs that it tried.
    """

    check: str
    family: str
    level: str
    promise: str
    status: Status
    message: str = ""
    draws: tuple[int | str, ...] = ()
    snippet: str = ""
    _: KW_ONLY
    cause: str = ""
    tested: Range = _UNTESTED

    @property
    def headline(self) -> str:
        """What went wrong, in one line."""
        first_line = self.message.partition("\n")[0]
        return self.cause if " " in self.cause else first_line

    def __str__(self) -> str:
        body = [f"Promise: {self.promise}", self.message]
        if self.snippet:
            body += ["To reproduce:", textwrap.indent(self.snippet, "  ")]
        return f"{self.status.upper()} {self.check}\n" + textwrap.indent("\n".join(body), "  ")


class Finding(NamedTuple):
    """One cause: the `result` that shows it best, and the `others` that it also breaks."""

    result: Result
    others: tuple[Result, ...]

    def __str__(self) -> str:
        if not self.others:
            return str(self.result)
        names = [other.check for other in self.others[:_MOST_NAMED]]
        rest = len(self.others) - len(names)
        also = f"The same cause breaks {', '.join(names)}{f' and {rest} more' if rest else ''}."
        return f"{self.result}\n" + textwrap.indent(textwrap.fill(also, _WIDTH), "  ")


@dataclass(frozen=True)
class Report:
    """What a run of the suite found. Print it for a summary.

    Attributes:
        subject: The backend or function that was checked.
        results: One for each check.
        examples: The budget of each check.
        seed: The same seed gives the same report.
        notes: Anything else that a reader should know.
        conventions: Those that explain a function's values, where they differ from rlnn's.
        complete: False until the last check is done. Until then it is not ok, and has no level.
        available: How many checks there are without `select`.
    """

    subject: str
    results: tuple[Result, ...]
    examples: int
    seed: int
    notes: tuple[str, ...] = ()
    conventions: tuple[str, ...] = ()
    _: KW_ONLY
    complete: bool = True
    available: int | None = None

    @property
    def failures(self) -> list[Result]:
        return self._with("failed")

    @property
    def warnings(self) -> list[Result]:
        return self._with("warning")

    @property
    def findings(self) -> list[Finding]:
        """The failures and then the warnings, with those that share a cause as one."""
        by_cause: dict[str, list[Result]] = {}
        for result in self.failures + self.warnings:
            by_cause.setdefault(result.cause or result.check, []).append(result)
        return [Finding(first, tuple(others)) for first, *others in by_cause.values()]

    @property
    def tested(self) -> Range:
        """The range of all the inputs that were tried."""
        return merged(result.tested for result in self.results)

    @property
    def ok(self) -> bool:
        """The run ended, nothing failed, and something ran: a skip is never a pass."""
        ran = any(result.status != "skipped" for result in self.results)
        return self.complete and ran and not self.failures

    @property
    def level(self) -> str | None:
        """The highest level at which checks passed, with none failing there or below."""
        reached = None
        for level in _LEVELS if self.complete else ():
            seen = {result.status for result in self.results if result.level == level}
            if seen & {"failed", "expected failure"}:
                break
            if "passed" in seen:
                reached = level
        return reached

    def to_json(self) -> str:
        verdict = {"format_version": FORMAT_VERSION, "ok": self.ok, "level": self.level}
        findings = [
            {
                "status": first.status,
                "summary": first.headline,
                "checks": [each.check for each in (first, *others)],
            }
            for first, others in self.findings
        ]
        summary = {"complete": self.complete, "findings": findings, "tested": asdict(self.tested)}
        return json.dumps({**verdict, **summary, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        findings = self.findings
        reasons = Counter(
            f"{result.status}: {result.message}"
            for result in self._with("skipped") + self._with("expected failure")
        )
        sections = [
            "\n".join(filter(None, self._summary())),
            "\n".join(f"- {each.status}, {each.check}: {each.headline}" for each, _ in findings),
            "\n".join(self.notes),
            *map(str, findings[:SHOWN]),
            self._table(),
            "\n".join(f"{n} {reason}" for reason, n in reasons.items()),
        ]
        return "\n\n".join(section for section in sections if section)

    def _summary(self) -> list[str]:
        counts = Counter(result.status for result in self.results)
        tally = ", ".join(f"{n} {status}" for status, n in sorted(counts.items())) or "none run"
        word = "OK" if self.ok else "NOT OK" if self.complete else "INCOMPLETE"
        lines = [
            f"{self.subject}: {word}; level reached: {self.level or 'none'} "
            f"({tally}; seed {self.seed})"
        ]
        if self.available is not None and len(self.results) < self.available:
            why = "were selected" if self.complete else "are done"
            lines.append(
                f"Only {len(self.results):,} of {self.available:,} checks {why}. "
                "This report says nothing about the rest."
            )
        subjects = {result.check.partition(".")[0] for result in self.results}
        return [*lines, self.tested.describe(by_argument=len(subjects) == 1)]

    def _with(self, status: Status) -> list[Result]:
        return [result for result in self.results if result.status == status]

    def _table(self) -> str:
        """Checks passed, out of all, for each family and level."""
        rows = [f"{'passed':<24}" + "".join(f"{level:>12}" for level in _LEVELS)]
        for family in dict.fromkeys(result.family for result in self.results):
            cells = []
            for level in _LEVELS:
                seen = [r.status for r in self.results if (r.family, r.level) == (family, level)]
                cells.append(f"{seen.count('passed')}/{len(seen)}" if seen else "-")
            rows.append(f"{family:<24}" + "".join(f"{cell:>12}" for cell in cells))
        return "\n".join(rows)
