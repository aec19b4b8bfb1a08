"""`rlnn samples`."""

import argparse
from pathlib import Path

from rlnn_core.arguments import checks
from rlnn_core.cli import settings
from rlnn_core.cli.commands import Commands
from rlnn_core.errors import RunFolderError
from rlnn_core.runs.run_folder import RunFolder
from rlnn_core.runs.terminal import TERMINAL
from rlnn_core.storage.files import require_version


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("samples", help="show a run's completions, with their rewards")
    parser.add_argument("folder", metavar="DIR", type=Path, help="a run folder")
    parser.add_argument("--update", metavar="N", type=int, help="only that update's")
    parser.add_argument("--count", metavar="N", type=int, default=4, help="(default: the last 4)")
    parser.add_argument("--worst", action="store_true", help="those with the lowest rewards")
    parser.add_argument("--whole", action="store_true", help="all of each prompt")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    settings.require_training()
    from rlnn_core.runs.log import read_log
    from rlnn_core.runs.samples import FORMAT_VERSION, SAMPLES, reward_of, shown

    count, path = (
        checks.whole_number("--count", arguments.count, least=1),
        arguments.folder / SAMPLES,
    )
    if not path.exists():
        algorithm, _ = RunFolder(arguments.folder).config()
        raise RunFolderError(
            f"this {algorithm} run has no {SAMPLES}; grpo, token-ppo and distill write one, unless "
            "log_samples is 0"
        )
    samples = [x for x in read_log(path) if arguments.update in (None, x["steps"])]
    if not samples:
        raise RunFolderError(
            f"{path} has no samples"
            + f" of update {arguments.update}" * (arguments.update is not None)
        )
    if arguments.worst:
        samples.sort(key=reward_of, reverse=True)
    for sample in samples[-count:]:
        require_version(path, sample.get("format_version"), FORMAT_VERSION, RunFolderError)
        print(shown(sample, whole=arguments.whole), file=TERMINAL.out)
    return 0
