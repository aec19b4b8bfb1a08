"""`help()` on a building block names each of its arguments, and its repr shows their values."""

import inspect

import pytest

import rlnn_core
import rlnn_torch

HOMES = ("maths", "blocks", "records", "presets", "tensor_data")


def is_building_block(kind):
    homes = tuple(f"rlnn_core.{home}" for home in HOMES)
    return isinstance(kind, type) and any(x.__module__.startswith(homes) for x in kind.__mro__)


PUBLIC = {name: getattr(rl, name) for rl in (rlnn_core, rlnn_torch) for name in rl.__all__}


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if is_building_block(x)])
def test_the_docstring_names_each_argument(name):
    kind = PUBLIC[name]
    arguments = [x for x in inspect.signature(kind).parameters if not x.startswith("_")]
    assert [x for x in arguments if f"`{x}`" not in kind.__doc__] == []
    assert kind.__repr__ is not object.__repr__


def test_a_presets_repr_lists_what_it_covers():
    assert repr(rlnn_core.preset("sb3")).startswith("<rlnn preset for sb3 2.9.2: gae, whiten, ")
