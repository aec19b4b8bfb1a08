"""`rlnn resume`, `eval`, `export` and `plot`: the commands that read run folders."""

import argparse
from pathlib import Path

from rlnn_core.cli import settings
from rlnn_core.cli.commands import Commands
from rlnn_core.config.run import RunConfig
from rlnn_core.config.sources import merge
from rlnn_core.errors import ConfigError, require_extra
from rlnn_core.runs.run_folder import RunFolder, run_or_checkpoint
from rlnn_core.runs.terminal import printable

_ANY_CHECKPOINT = "a run folder, or any checkpoint, such as DIR/best"


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("resume", help="go on with a run, on any backend")
    _add_stored_run(parser)
    parser.add_argument("--steps", metavar="N", help="the new total (default: the run's own)")
    parser.set_defaults(run=resume)
    parser = commands.add_parser("eval", help="score a checkpoint, or a run's latest")
    _add_stored_run(parser, _ANY_CHECKPOINT)
    parser.add_argument("--sample", action="store_true", help="draw actions (default: greedy)")
    parser.add_argument("--video", metavar="FILE", type=Path, help="a .mp4 or .gif of one episode")
    parser.set_defaults(run=evaluate)
    parser = commands.add_parser("export", help="write a policy as ONNX or for torch.export")
    _add_stored_run(parser, _ANY_CHECKPOINT, hardware=False)
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help=".onnx or .pt2 (default: policy.onnx, in DIR)"
    )
    parser.set_defaults(run=export)
    parser = commands.add_parser("plot", help="draw the learning curves of runs")
    parser.add_argument("folders", nargs="+", metavar="DIR", type=Path, help="runs, or sweeps")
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
    stored = _stored_run(arguments, RunFolder(arguments.folder))
    from rlnn_core.runs import run

    return run.resume(*stored, trust_code=arguments.trust_code)


def evaluate(arguments: argparse.Namespace) -> int:
    folder, checkpoint = run_or_checkpoint(arguments.folder)
    _, algorithm, config = _stored_run(arguments, folder)
    if arguments.sample:
        if not hasattr(config, "eval_sample"):
            raise ConfigError(f"--sample does not apply to {algorithm}")
        config = merge(config, {"eval_sample": True})
    from rlnn_core.runs import run

    options = {"trust_code": arguments.trust_code, "video": arguments.video}
    run.evaluate(folder, algorithm, config, checkpoint=checkpoint, **options)
    return 0


def export(arguments: argparse.Namespace) -> int:
    folder, checkpoint = run_or_checkpoint(arguments.folder)
    stored, out = _stored_run(arguments, folder), arguments.out or arguments.folder / "policy.onnx"
    from rlnn_core.runs import run

    run.export(*stored, out, trust_code=arguments.trust_code, checkpoint=checkpoint)
    return 0


def plot(arguments: argparse.Namespace) -> int:
    require_extra("train", "matplotlib")
    from rlnn_core.runs.plot import plot

    first, *others = arguments.folders
    out = arguments.out or (Path() if others else first) / "curves.png"
    plot(arguments.folders, out, arguments.metric)
    print(printable(str(out)))
    return 0


def _add_stored_run(
    parser: argparse.ArgumentParser, what: str = "a run folder", *, hardware: bool = True
) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help=what)
    if hardware:
        settings.add_hardware(parser, "the run's own")
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="let a folder that you did not make run the code that it brings or names",
    )
    settings.add_overrides(parser)


def _stored_run(
    arguments: argparse.Namespace, folder: RunFolder
) -> tuple[RunFolder, str, RunConfig]:
    settings.require_training()
    algorithm, stored = folder.config()
    folder.typed = {entry.partition("=")[0].strip() for entry in arguments.overrides}
    return folder, algorithm, settings.of_stored_run(arguments, algorithm, stored)
