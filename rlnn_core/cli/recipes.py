"""`rlnn recipes`."""

import argparse

from rlnn_core.cli.commands import Commands
from rlnn_core.config.recipes import recipe, recipe_names


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("recipes", help="list the shipped settings, or print one's file")
    parser.add_argument("name", nargs="?")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.name is not None:
        print(recipe(arguments.name).text, end="")
        return 0
    for each in map(recipe, recipe_names()):
        print(f"{each.name:10}{', '.join(each.algorithms):15}{each.about}")
    return 0
