"""How a check ends when it does not pass."""

from typing import Any

from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.strategies import Case


class Violation(AssertionError):
    """A promise was broken. `case` is the input, and `got` and `expected` the two values."""

    def __init__(
        self, what: str, case: Case | None = None, got: Any = None, expected: Any = None
    ) -> None:
        super().__init__(what)
        self.what, self.case, self.got, self.expected = what, case, got, expected
        self.draws: list[int | str] = []
        self.wrong: Table | None = None
        """Which elements of `got` are out of tolerance, where that is known."""

    def __str__(self) -> str:
        lines = [self.what]
        lines += ["Input:"] if self.case else []
        lines += [f"  {name} = {_plain(value)!r}" for name, value in (self.case or {}).items()]
        if self.got is not None:
            lines.append(f"Got:      {_plain(self.got)}")
        if self.expected is not None:
            lines.append(f"Expected: {_plain(self.expected)}")
        return "\n".join(lines)


def _plain(value: Any) -> Any:
    if getattr(value, "size", 0) > 200:
        return f"an array of shape {value.shape}"
    return value.tolist() if hasattr(value, "tolist") else value
