"""One small edit to the source of one of rlnn's functions."""

import ast
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

from rlnn_conformance.running import runner
from rlnn_conformance.running.backend import checks_of, find


@dataclass(frozen=True)
class Mutant:
    fault: str
    rule: str
    """The kind of fault that it is."""
    function: str
    """As `module:name`. A bare module is one of `rlnn_core.maths`."""
    right: str
    wrong: str
    select: str
    """The checks of what it changes."""
    backend: str = "torch"

    @contextmanager
    def planted(self) -> Iterator[None]:
        """Swaps the function's code in place, so that every importer of it is affected."""
        module = self.function.partition(":")[0]
        path = self.function if "." in module else f"rlnn_core.maths.{self.function}"
        target: Any = pkgutil.resolve_name(path)
        target = getattr(target, "__func__", target)
        # Unparsing makes the text independent of how the file is formatted.
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(target))))
        if self.right not in source:
            raise LookupError(f"{path} no longer holds {self.right!r}; update the mutant")
        compiled = compile(source.replace(self.right, self.wrong), f"<{self.fault}>", "exec")
        original = target.__code__
        target.__code__ = next(
            x
            for x in compiled.co_consts
            if isinstance(x, CodeType) and x.co_name == original.co_name
        )
        try:
            yield
        finally:
            target.__code__ = original

    def caught_by(self, seed: int = 0) -> str | None:
        """The first check that sees a wrong result at the default budget. A crash does not count."""
        checks = runner.selected(checks_of(find(self.backend)), self.select)
        with self.planted():
            for check in checks:
                if check.unavailable() is None:
                    found = runner.find_violation(
                        check, runner.DEFAULT_EXAMPLES, seed, shrink=False
                    )
                    if found is not None and not found.what.startswith("it raised"):
                        return check.id
        return None
