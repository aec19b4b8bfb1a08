"""Where each command adds its parser."""

from argparse import ArgumentParser
from typing import Protocol


class Commands(Protocol):
    """What `add_subparsers` returns, whose class argparse keeps private."""

    def add_parser(self, name: str, *, help: str, description: str = ...) -> ArgumentParser: ...
