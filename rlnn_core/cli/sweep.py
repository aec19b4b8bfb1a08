"""`rlnn sweep`."""

import argparse
import time
from pathlib import Path

from rlnn_core.arguments import checks
from rlnn_core.cli import settings
from rlnn_core.cli.commands import Commands
from rlnn_core.config.sources import split_at_commas
from rlnn_core.errors import ConfigError


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("sweep", help="train with several seeds, or a grid of settings")
    settings.add_new_run(parser)
    parser.add_argument(
        "--seeds", metavar="N", default="3", help="how many, from --seed on, or a list (default: 3)"
    )
    parser.add_argument(
        "--grid",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="a setting's values, with any list in brackets; repeat it for more settings",
    )
    parser.add_argument(
        "--jobs", metavar="N", type=int, default=1, help="runs at once (default: 1)"
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="the folder for all the runs")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    settings.require_training()
    from rlnn_core.runs.sweep import Sweep, trials

    base, jobs = (
        settings.of_new_run(arguments),
        checks.whole_number("--jobs", arguments.jobs, least=1),
    )
    settings.suggest_recipe(arguments, base)
    planned = trials(base, _grid(arguments.grid), _seeds(arguments.seeds, getattr(base, "seed", 0)))
    out = arguments.out or Path("runs", f"sweep-{time.strftime('%Y%m%d-%H%M%S')}")
    print(f"{len(planned)} runs, in {out}")
    return Sweep(arguments.algorithm, planned, out, jobs).run()


def _grid(entries: list[str]) -> dict[str, list[str]]:
    grid = {}
    for entry in entries:
        key, _, text = (part.strip() for part in entry.partition("="))
        if not (values := list(dict.fromkeys(split_at_commas(text)))):
            raise ConfigError(f"--grid {entry!r} must have the form key=value,value")
        if key == "seed" or key in grid:
            raise ConfigError(f"--grid has {key} twice, or in place of --seeds")
        grid[key] = values
    return grid


def _seeds(text: str, first: int) -> range | list[int]:
    words = split_at_commas(text)
    if not words or not all(word.isdecimal() for word in words) or text.strip() == "0":
        raise ConfigError(f"--seeds must be a count, or a list such as 0,1,2, got {text!r}")
    if "," in text:
        return list(dict.fromkeys(map(int, words)))
    return range(first, first + min(int(text), 2**31))
