"""`rlnn presets`."""

import argparse

from rlnn_core.cli.commands import Commands
from rlnn_core.presets import PRESETS, preset


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("presets", help="list the presets, show one, or compare two")
    parser.add_argument("name", nargs="?")
    parser.add_argument("other", nargs="?")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.name is None:
        print("\n".join(f"{each.name} {each.version}" for each in PRESETS.values()))
    elif arguments.other is None:
        print(preset(arguments.name))
    else:
        print(preset(arguments.name).diff(preset(arguments.other)))
    return 0
