"""Parses the command line, and turns rlnn's errors into a message and an exit status."""

import argparse
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rlnn_core.cli import (
    audit,
    backends,
    conform,
    convert,
    graph,
    presets,
    recipes,
    runs,
    samples,
    sweep,
    train,
)
from rlnn_core.errors import DivergedError, RlnnError, SamplerError, WorkerError, is_out_of_memory
from rlnn_core.runs.terminal import printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_COLOURS = re.compile(r"\x1b\[\d+m")  # Gymnasium's warnings have them.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="rlnn", description="Reinforcement learning on PyTorch, JAX and MLX."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    of_runs = train, sweep, runs, samples, recipes, convert
    for command in (*of_runs, graph, conform, audit, backends, presets):
        command.add_to(commands)
    arguments, rest = parser.parse_known_args(argv)
    # argparse stops collecting positionals at the first flag, so later overrides arrive as `rest`.
    if rest and (not hasattr(arguments, "overrides") or any(word[:1] == "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    try:
        with _notices():
            status: int = arguments.run(arguments)
    except RlnnError as error:
        print(f"rlnn: error: {printable(str(error))}", file=sys.stderr)
        return (
            FAILED if isinstance(error, DivergedError | SamplerError | WorkerError) else BAD_INPUT
        )
    except KeyboardInterrupt:
        print("rlnn: interrupted", file=sys.stderr)
        return INTERRUPTED
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        said = [f"out of memory: {error!s:.300}", *getattr(error, "__notes__", ())[-1:]]
        print(f"rlnn: error: {printable('; '.join(said))}", file=sys.stderr)
        return FAILED
    return status


class _Notice(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def _notices() -> Iterator[None]:
    """rlnn's log and any warnings, each as one plain line."""
    log, handler = logging.getLogger("rlnn"), logging.StreamHandler()
    handler.setFormatter(_Notice("rlnn: %(message)s"))
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning(
                "%s", _COLOURS.sub("", str(message))
            )
            yield
    finally:
        log.removeHandler(handler)
