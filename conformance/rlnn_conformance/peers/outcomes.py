"""What an audit found."""

import json
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from rlnn_conformance.running.report import Report

FORMAT_VERSION = 1
_WIDTH = 160


@dataclass(frozen=True)
class Outcome:
    """The outcome for one of the peer's functions."""

    function: str
    spec: str
    address: str
    """Where the peer keeps it, as `module:attribute`."""
    report: Report | None
    """`None` if it was not audited."""
    note: str = ""
    """How it was called, or why it was not audited."""

    @property
    def status(self) -> Literal["passed", "failed", "not audited"]:
        if self.report is None:
            return "not audited"
        return "passed" if self.report.ok else "failed"

    def __str__(self) -> str:
        head = f"{self.status.upper():<7} {self.function} as {self.spec}"
        if self.report is None:
            return f"{head}: {self.note}"
        counts = Counter(result.status for result in self.report.results)
        ran = len(self.report.results) - counts["skipped"]
        lines = [f"{head}: {counts['passed']} of {ran} checks passed"]
        lines += [f"note: {self.note}"] * bool(self.note)
        for result, _ in self.report.findings:
            line = f"{result.status}: {result.headline} ({result.check.partition('.')[2]})"
            lines.append(textwrap.shorten(line, _WIDTH))
        return "\n        ".join(lines)


@dataclass(frozen=True)
class Audit:
    peer: str
    version: str
    pinned: str
    """The version that the adapter was written for."""
    outcomes: tuple[Outcome, ...]
    selected: int
    """How many functions were asked for. A run that is under way has fewer outcomes."""
    known: int
    """How many functions the adapter has."""

    @property
    def complete(self) -> bool:
        return len(self.outcomes) == self.selected

    @property
    def ok(self) -> bool:
        """The run ended, nothing failed, and something passed."""
        statuses = {outcome.status for outcome in self.outcomes}
        return self.complete and "passed" in statuses and "failed" not in statuses

    @property
    def notice(self) -> str:
        """What to bear in mind about a version other than the pinned one."""
        if self.version.partition("+")[0] == self.pinned:
            return ""
        return (
            f"The adapter was written for {self.peer} {self.pinned}, and this is version "
            f"{self.version}. A failure may be a changed convention."
        )

    def to_json(self) -> str:
        outcomes = [
            {**vars(each), "status": each.status}
            | {"report": json.loads(each.report.to_json()) if each.report else None}
            for each in self.outcomes
        ]
        verdict = {"format_version": FORMAT_VERSION, "ok": self.ok, "complete": self.complete}
        return json.dumps({**verdict, **vars(self), "outcomes": outcomes}, indent=2)

    def __str__(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        tally = ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "not audited"))
        lines = [f"{self.peer} {self.version}: of {len(self.outcomes)} functions, {tally}"]
        for status in ("failed", "not audited"):
            if names := [each.function for each in self.outcomes if each.status == status]:
                lines.append(f"  {status}: {', '.join(names)}")
        if len(self.outcomes) < self.known:
            lines.append(f"This covers only {len(self.outcomes)} of the adapter's {self.known}.")
        return "\n".join([*lines, self.notice]).rstrip()
