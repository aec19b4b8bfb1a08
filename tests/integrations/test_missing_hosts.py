import sys
import tomllib
from importlib import import_module

import pytest
from folders import ROOT

from rlnn_core import MissingExtraError


@pytest.mark.parametrize(
    ("adapter", "host", "extra"),
    [
        ("rlnn_torch.integrations.sb3", "stable_baselines3", "sb3"),
        ("rlnn_torch.integrations.sb3_contrib", "sb3_contrib", "sb3-contrib"),
        ("rlnn_torch.integrations.torchrl", "torchrl", "torchrl"),
        ("rlnn_torch.integrations.trl", "trl", "trl"),
        ("rlnn_jax.integrations.tunix", "tunix", "tunix"),
        ("rlnn_mlx.integrations.mlx_lm_lora", "mlx_lm_lora", "mlx-lm-lora"),
    ],
)
def test_an_adapter_names_the_extra_that_brings_its_host(adapter, host, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, host, None)
    monkeypatch.delitem(sys.modules, adapter, raising=False)
    with pytest.raises(MissingExtraError, match=rf"{host} is not installed.*rlnn\[{extra}\]"):
        import_module(adapter)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert host.replace("_", "-") in " ".join(project["optional-dependencies"][extra])
