"""`rlnn conform`."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlnn_core.cli.commands import Commands
from rlnn_core.errors import ConfigError

if TYPE_CHECKING:
    from rlnn_conformance import Report

_MOST_WORKERS = 4
_SHARE_SPENT_SAVING = 0.03


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("conform", help="check a backend against the oracle")
    add = parser.add_argument
    add("backend", help="a backend's name, a module, or module:engine")
    add("--select", action="append", metavar="PATTERN", help="a function, promise, family or level")
    add("--device", metavar="D", help="see `rlnn backends` (default: the best)")
    add("--examples", type=int, metavar="N", help="the budget of each check")
    add("--seed", type=int, default=0, metavar="N")
    add("--json", type=Path, metavar="FILE", help="also keep the report here, as it grows")
    add("--expected-failures", type=Path, metavar="FILE", help="a JSON object of check: reason")
    add("--generate-code", action="store_true", help="use the full compiler, such as Inductor")
    add(
        "--workers",
        type=int,
        metavar="N",
        help=f"processes (default: the cores, up to {_MOST_WORKERS})",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rlnn_conformance import Report, check_backend

    if arguments.json is not None and (
        arguments.json.is_dir() or not arguments.json.parent.is_dir()
    ):
        raise ConfigError(f"--json {arguments.json} must be a file in a folder that exists")
    excuses = _read_expected_failures(arguments.expected_failures)
    stream = _Stream(arguments.json)
    # At once, so that a run killed early cannot leave an older run's verdict behind.
    stream(Report(arguments.backend, (), arguments.examples or 0, arguments.seed, complete=False))
    sys.path.append(os.getcwd())  # For a backend that is a module in this folder.
    # Starting workers would take longer than a selection does.
    workers = 1 if arguments.select else min(os.cpu_count() or 1, _MOST_WORKERS)
    report = check_backend(
        arguments.backend,
        seed=arguments.seed,
        device=arguments.device,
        select=arguments.select,
        expected_failures=excuses,
        generate_code=arguments.generate_code,
        workers=workers if arguments.workers is None else arguments.workers,
        progress=_show_progress,
        watch=stream,
        **({} if arguments.examples is None else {"examples": arguments.examples}),
    )
    print(report)
    stream.save(report)
    return 0 if report.ok else 1


class _Stream:
    """Prints each new finding as it comes, and keeps the JSON file up to date."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._next_save = 0.0

    def __call__(self, report: "Report") -> None:
        newest = report.results[-1] if report.results else None
        is_finding = (
            newest is not None
            and newest.status == "failed"
            and any(finding.result.check == newest.check for finding in report.findings)
        )
        if newest is not None and is_finding:
            clear = "\r\033[K" if sys.stderr.isatty() else ""
            print(f"{clear}FAILED {newest.check}: {newest.headline}", file=sys.stderr, flush=True)
        started = time.monotonic()
        if is_finding or started >= self._next_save:
            self.save(report)
            self._next_save = started + (time.monotonic() - started) / _SHARE_SPENT_SAVING

    def save(self, report: "Report") -> None:
        if self._path is None:
            return
        try:
            if self._path.exists() and not self._path.is_file():  # A pipe takes only one report.
                if report.complete:
                    self._path.write_text(report.to_json() + "\n", encoding="utf-8")
                return
            # A rename is atomic, so a kill at any moment leaves whole JSON.
            target = self._path.resolve()
            draft = target.with_name(f".{target.name}.tmp")
            draft.write_text(report.to_json() + "\n", encoding="utf-8")
            draft.replace(target)
        except OSError as error:
            raise ConfigError(f"cannot write {self._path}: {error.strerror}") from error


def _read_expected_failures(path: Path | None) -> Any:
    try:
        return None if path is None else json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error


def _show_progress(done: int, total: int) -> None:
    live = sys.stderr.isatty()
    if live or done == total or done % 200 == 0:
        end = "\r" if live and done < total else "\n"
        print(f"checked {done} of {total}", end=end, file=sys.stderr, flush=True)
