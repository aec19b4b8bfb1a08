"""`rlnn train` and `rlnn config`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from rlnn_core.cli import settings
from rlnn_core.cli.commands import Commands

_ORDER = "Flags beat key=value, which beats the --config file, which beats the --recipe."


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("train", help="train an agent", description=_ORDER)
    settings.add_new_run(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, help="a new or empty run folder")
    parser.set_defaults(run=run)
    parser = commands.add_parser(
        "config", help="print a run's settings as JSON", description=_ORDER
    )
    settings.add_new_run(parser)
    parser.set_defaults(run=show)


def run(arguments: argparse.Namespace) -> int:
    settings.require_training()
    from rlnn_core.runs.run import train

    config = settings.of_new_run(arguments)
    settings.suggest_recipe(arguments, config)
    return train(arguments.algorithm, config, arguments.out)


def show(arguments: argparse.Namespace) -> int:
    print(json.dumps(asdict(settings.of_new_run(arguments)), indent=2))
    return 0
