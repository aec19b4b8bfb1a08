"""`rlnn conform`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from rlnn_core.errors import ConfigError

_MOST_WORKERS = 4


def add_to(commands: Any) -> None:
    parser = commands.add_parser("conform", help="check a backend against the oracle")
    add = parser.add_argument
    add("backend", help="a backend's name, a module, or module:engine")
    add("--select", action="append", metavar="PATTERN", help="a function, promise, family or level")
    add("--device", metavar="D", help="see `rlnn backends` (default: the best)")
    add("--examples", type=int, metavar="N", help="the budget of each check")
    add("--seed", type=int, default=0, metavar="N")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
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
    from rlnn_conformance import check_backend

    if arguments.json is not None and (
        arguments.json.is_dir() or not arguments.json.parent.is_dir()
    ):
        raise ConfigError(f"--json {arguments.json} must be a file in a folder that exists")
    sys.path.append(os.getcwd())  # For a backend that is a module in this folder.
    # Starting workers would take longer than a selection does.
    workers = 1 if arguments.select else min(os.cpu_count() or 1, _MOST_WORKERS)
    report = check_backend(
        arguments.backend,
        seed=arguments.seed,
        device=arguments.device,
        select=arguments.select,
        expected_failures=_read_expected_failures(arguments.expected_failures),
        generate_code=arguments.generate_code,
        workers=workers if arguments.workers is None else arguments.workers,
        progress=_show_progress,
        **({} if arguments.examples is None else {"examples": arguments.examples}),
    )
    print(report)
    if arguments.json is not None:
        try:
            arguments.json.write_text(report.to_json() + "\n", encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {arguments.json}: {error.strerror}") from error
    return 0 if report.ok else 1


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
