"""What a release pickled still loads, and today's objects pickle wherever its did."""

import dataclasses
import pickle
from importlib import import_module

import numpy as np
import picklable
import pytest
import torch
from folders import ROOT

import rlnn_torch
from rlnn_core.config.settings import Settings
from rlnn_core.moved import MOVED, RENAMED

RELEASED = pickle.loads((ROOT / "tests/released/0.1.0.pickles").read_bytes())


def released(backend):
    return {name: pickle.loads(x) for (of, name), x in RELEASED.items() if of == backend}


def test_the_releases_pickles_load_as_todays_objects(rl):
    loaded, today = released(rl.ENGINE.name), picklable.objects(rl.ENGINE.name)
    assert len(loaded) > 25
    for name, old in loaded.items():
        for each in (old, pickle.loads(pickle.dumps(today[name]))):
            assert type(each).__qualname__ == type(today[name]).__qualname__, name
            if name == "preset":  # It may since have learnt of more functions.
                assert each.settings.items() <= today[name].settings.items()
            elif dataclasses.is_dataclass(old) or name in ("classes", "functions"):
                assert each == today[name], name


def test_the_releases_networks_compute_and_train_as_todays():
    loaded, today = released("torch"), picklable.objects("torch")
    x, actions = torch.linspace(-1, 1, 12).reshape(4, 3), torch.tensor([0, 1, 1, 0])
    ones = torch.ones(4)
    torch.testing.assert_close(loaded["mlp"](x), today["mlp"](x))
    before = loaded["QFunction"].weights()
    for networks in (loaded, today):
        networks["QFunction"].td_step(x, actions, ones)
    after, wanted = loaded["QFunction"].weights(), today["QFunction"].weights()
    assert any((after[name] != before[name]).any() for name in after)
    for name in wanted:
        np.testing.assert_array_equal(after[name], wanted[name])
    assert isinstance(loaded["QFunction"], rlnn_torch.QFunction)


@pytest.mark.parametrize("old", MOVED)
def test_a_module_that_moved_imports_under_its_old_name(old):
    assert import_module(old) is import_module(MOVED[old])
    for name, today in RENAMED.get(old, {}).items():
        assert getattr(import_module(old), name).__name__ == today


def test_settings_can_be_hashed():
    """A compiler's static arguments must be."""
    configs = [x for x in released("torch").values() if isinstance(x, Settings)]
    assert len({*configs, *(dataclasses.replace(x) for x in configs)}) == len(configs) > 4
