"""The code that a run's settings name, and where it lies. Nothing here imports it."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import fields
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from rlnn_core.config.settings import Settings
from rlnn_core.config.wrapper_names import NamedWrapper

_NAME_CODE = (
    "env",
    "callbacks",
    "rewards",
    "tools",
    "environment_factory",
    "listeners",
    "unfreeze_epoch",
)


class Reference(NamedTuple):
    setting: str
    text: str
    """`module:name` or `file.py:name`."""

    @property
    def source(self) -> str:
        return self.text.rpartition(":")[0]

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")

    def places(self) -> list[Path]:
        """The file, or each package and module on the way to it."""
        if self.is_file:
            return [Path(self.source)]
        found: list[str] = []
        search = [*sys.path, os.getcwd()]
        for part in self.source.split("."):
            if (spec := PathFinder.find_spec(part, search)) is None:
                break
            search = list(spec.submodule_search_locations or ())
            found += [spec.origin] if spec.origin else search
        return list(map(Path, found))

    def is_at(self, file: str) -> bool:
        """Whether it names that file, and that is no part of an installed package."""
        path = Path(file).resolve()
        is_installed = {"site-packages", "dist-packages"} & set(path.parts) or lies_in(
            path, Path(sysconfig.get_path("stdlib"))
        )
        return not is_installed and path in [place.resolve() for place in self.places()]


def references(settings: Settings) -> Iterator[Reference]:
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Settings):
                yield from references(item)
            elif setting.name == "wrappers":
                if ":" in (name := NamedWrapper.read(item).name):
                    yield Reference(setting.name, name)
            elif setting.name in _NAME_CODE and isinstance(item, str) and ":" in item:
                yield Reference(setting.name, item)


def lies_in(path: Path, folder: Path) -> bool:
    """By its real place, or because a link in `folder` leads to it."""
    home, whole = folder.resolve(), path.absolute()
    return any(step.resolve().is_relative_to(home) for step in (whole, *whole.parents))
