"""`rlnn resume`, `rlnn eval` and `rlnn plot`: the commands that read run folders."""

import argparse
from pathlib import Path

from rlnn_core.cli import settings
from rlnn_core.cli.commands import Commands
from rlnn_core.config.run import RunConfig
from rlnn_core.errors import require_extra
from rlnn_core.runs.run_folder import RunFolder
from rlnn_core.runs.terminal import printable


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("resume", help="go on with a run, on any backend")
    _add_stored_run(parser)
    parser.add_argument("--steps", metavar="N", help="the new total (default: the run's own)")
    parser.set_defaults(run=resume)
    parser = commands.add_parser("eval", help="score a run's latest checkpoint")
    _add_stored_run(parser)
    parser.set_defaults(run=evaluate)
    parser = commands.add_parser("plot", help="draw the learning curves of runs")
    parser.add_argument("folders", nargs="+", metavar="DIR", type=Path)
    parser.add_argument(
        "--out",
        "--png",
        metavar="FILE",
        type=Path,
        help="(default: curves.png, in the run's folder if there is one run, and otherwise here)",
    )
    parser.add_argument("--metric", help="a key of the log (default: the return or reward)")
    parser.set_defaults(run=plot)


def resume(arguments: argparse.Namespace) -> int:
    stored = _stored_run(arguments)
    from rlnn_core.runs import run

    return run.resume(*stored, trust_code=arguments.trust_code)


def evaluate(arguments: argparse.Namespace) -> int:
    stored = _stored_run(arguments)
    from rlnn_core.runs import run

    run.evaluate(*stored, trust_code=arguments.trust_code)
    return 0


def plot(arguments: argparse.Namespace) -> int:
    require_extra("train", "matplotlib")
    from rlnn_core.runs.plot import plot

    first, *others = arguments.folders
    out = arguments.out or (Path() if others else first) / "curves.png"
    plot(arguments.folders, out, arguments.metric)
    print(printable(str(out)))
    return 0


def _add_stored_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a run folder")
    settings.add_hardware(parser, "the run's own")
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="let a folder that you did not make run the code that it brings or names",
    )
    settings.add_overrides(parser)


def _stored_run(arguments: argparse.Namespace) -> tuple[RunFolder, str, RunConfig]:
    settings.require_training()
    folder = RunFolder(arguments.folder)
    algorithm, stored = folder.config()
    return folder, algorithm, settings.of_stored_run(arguments, algorithm, stored)
