"""`help()` explains every setting, and every class of the dataflow API."""

import inspect
import pydoc
import subprocess
import sys
from dataclasses import dataclass, fields

import pytest

from rlnn_core import PPOConfig, dataflow, learner_api
from rlnn_core.config import help_text
from rlnn_core.config.settings import Settings

CONFIGS = [x for x in map(vars(learner_api).get, learner_api.__all__) if issubclass(x, Settings)]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.__name__)
def test_help_gives_every_settings_meaning(config):
    shown = " ".join(pydoc.plain(pydoc.render_doc(config)).replace(" | ", " ").split())
    assert not config.__doc__.startswith(f"{config.__name__}(")
    for setting in fields(config):
        meaning = " ".join(help_text.meaning(config, setting.name).split())
        assert meaning, f"write a docstring under {setting.name}"
        assert f"{setting.name} = " in shown
        assert meaning in shown


def test_a_new_default_keeps_the_inherited_meaning():
    assert (
        "num_envs = 8\n        Copies of the environment. Allowed: at least 1." in PPOConfig.__doc__
    )


def test_without_source_the_defaults_are_still_listed():
    made = type("Made", (Settings,), {"__annotations__": {"size": int}, "size": 3})
    assert "size = 3" in help_text.lists_settings(dataclass(frozen=True)(made)).__doc__


def test_importing_reads_no_source():
    program = (
        "import rlnn_core.learner_api, rlnn_core.runs.algorithms\n"
        "from rlnn_core.config.help_text import _meanings\n"
        "assert _meanings.cache_info().misses == 0"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", dataflow.__all__)
def test_dataflows_classes_name_their_arguments(name):
    member = getattr(dataflow, name)
    if not isinstance(member, type) or issubclass(member, Exception):
        return
    assert not member.__doc__.startswith(f"{member.__name__}(")
    assert member.__repr__ is not object.__repr__
    if member is not dataflow.ModelInterfaceType:
        for argument in inspect.signature(member).parameters:
            assert argument.startswith("_") or f"{argument}:" in member.__doc__
