"""`rlnn backends`."""

import argparse

from rlnn_core.cli.commands import Commands
from rlnn_core.engine.registry import backend_names, load_backend
from rlnn_core.errors import RlnnError
from rlnn_core.runtime.default import with_default_runtime


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("backends", help="list the backends, their versions and devices")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    print(f"{'backend':<10}{'version':<16}devices")
    for name in backend_names():
        try:
            engine = with_default_runtime(load_backend(name))
        except RlnnError as error:
            print(f"{name:<10}{'-':<16}{error}")
            continue
        note = "" if engine.overrides("runtime") else " (building blocks only)"
        print(f"{name:<10}{engine.version():<16}{', '.join(engine.devices())}{note}")
    return 0
