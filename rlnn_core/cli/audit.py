"""`rlnn audit`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from rlnn_core.cli.commands import Commands
from rlnn_core.errors import ConfigError

_OWN = ("rlnn_core", "rlnn_torch", "rlnn_jax", "rlnn_conformance")
_LENT = (
    *("hypothesis", "_hypothesis_globals", "_hypothesis_ftz_detector"),
    *("sortedcontainers", "array_api_compat"),
)

# Runs in the peer's interpreter. It gets this rlnn, and of the suite's needs only those it lacks.
_BOOTSTRAP = """
import json, sys
own, lent, tag, ended, argv = json.loads(sys.argv[1])
if sys.version_info < (3, 11):
    sys.exit("this is Python %d.%d, and rlnn needs 3.11 or later" % sys.version_info[:2])
from importlib.machinery import PathFinder
class Finder:
    def __init__(self, homes):
        self.homes = homes
    def find_spec(self, name, path=None, target=None):
        return PathFinder.find_spec(name, [self.homes[name]]) if name in self.homes else None
sys.path[:] = [folder for folder in sys.path if folder]
sys.meta_path.insert(0, Finder(own))
if tag == sys.implementation.cache_tag:
    sys.meta_path.append(Finder(lent))
try:
    from rlnn_core.cli.main import main
except ImportError as error:
    sys.exit("%s: install rlnn[conformance] there" % error)
status = main(argv)
open(ended, "w").close()
sys.exit(status)
"""


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("audit", help="check another RL library against the oracle")
    add = parser.add_argument
    add("peer", help="trl, verl, openrlhf, sb3, torchrl, tianshou, rlax or rlox")
    add("--select", action="append", metavar="PATTERN", help="one of its functions, or a spec")
    add("--list", action="store_true", help="show its functions, and check none")
    add("--examples", type=int, metavar="N", help="the budget of each check")
    add("--seed", type=int, default=0, metavar="N")
    add("--strict", action="store_true", help="count warnings as failures")
    add("--json", type=Path, metavar="FILE", help="also write the audit here, as it goes")
    add("--python", metavar="PATH", help="the peer's interpreter or virtual environment")
    add("-v", "--verbose", action="store_true", help="show each function's whole report")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.json is not None and (
        arguments.json.is_dir() or not arguments.json.parent.is_dir()
    ):
        raise ConfigError(f"--json {arguments.json} must be a file in a folder that exists")
    if arguments.python is not None:
        return _run_elsewhere(arguments)
    return _list(arguments) if arguments.list else _audit(arguments)


def _list(arguments: argparse.Namespace) -> int:
    from rlnn_conformance.peers.auditing import selected
    from rlnn_conformance.peers.catalogue import peer_called

    entries = selected(peer_called(arguments.peer).entries(), arguments.select)
    width = max(len(entry.name) for entry in entries)
    for entry in entries:
        print(f"{entry.name:<{width}}  {entry.spec:<24} {entry.address}")
    return 0


def _audit(arguments: argparse.Namespace) -> int:
    from rlnn_conformance.peers import Audit, audit

    out = sys.stdout

    def show(so_far: Audit) -> None:
        if not so_far.outcomes:
            text = f"Auditing {so_far.peer} {so_far.version}. {so_far.notice}".rstrip()
        elif arguments.verbose and (last := so_far.outcomes[-1]).report is not None:
            text = f"{last}\n\n{last.report}\n"
        else:
            text = str(so_far.outcomes[-1])
        print(text, file=out, flush=True)
        if arguments.json is not None:
            _write(arguments.json, so_far.to_json() + "\n")

    with redirect_stdout(sys.stderr):  # For whatever the peer prints.
        result = audit(
            arguments.peer,
            select=arguments.select,
            seed=arguments.seed,
            strict=arguments.strict,
            progress=show,
            **({} if arguments.examples is None else {"examples": arguments.examples}),
        )
    print(f"\n{result}")
    if all(outcome.report is None for outcome in result.outcomes):
        raise ConfigError(
            f"nothing of {result.peer} {result.version} could be audited; the adapter was "
            f"written for {result.pinned} with its dependencies"
        )
    if not result.ok and not arguments.verbose:
        print("-v shows each failure's input, both values, and a snippet that repeats it.")
    return 0 if result.ok else 1


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error


def _run_elsewhere(arguments: argparse.Namespace) -> int:
    given = os.path.expanduser(arguments.python)
    places = (given, os.path.join(given, "bin", "python"), os.path.join(given, "Scripts", "python"))
    python = next(filter(None, map(shutil.which, places)), None)
    if python is None:
        raise ConfigError(f"--python {given} is neither an interpreter nor a virtual environment")
    argv = ["audit", *(f"--select={pattern}" for pattern in arguments.select or ())]
    values = {name: getattr(arguments, name) for name in ("examples", "seed", "json")}
    argv += [f"--{name}={value}" for name, value in values.items() if value is not None]
    argv += [f"--{name}" for name in ("list", "strict", "verbose") if getattr(arguments, name)]
    with TemporaryDirectory() as folder:
        # A crash also exits with 1, which must not pass for a fault of the peer's.
        ended = Path(folder, "ended")
        tag = sys.implementation.cache_tag
        job = [_homes(_OWN), _homes(_LENT), tag, str(ended), [*argv, "--", arguments.peer]]
        try:
            status = subprocess.call([python, "-c", _BOOTSTRAP, json.dumps(job)])
        except OSError as error:
            raise ConfigError(f"cannot run {python}: {error.strerror}") from error
        if not ended.exists():
            raise ConfigError(f"{python} did not finish the audit (exit status {status})")
    return status


def _homes(modules: tuple[str, ...]) -> dict[str, str]:
    """The folder from which each of `modules` is imported here."""
    homes = {}
    for name in modules:
        if (spec := find_spec(name)) is not None and spec.origin is not None:
            homes[name] = str(Path(spec.origin).parents[bool(spec.submodule_search_locations)])
    return homes
