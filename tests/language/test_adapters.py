"""Adapters in and out, narrow exports, and other libraries' own models and tokenizers."""

import json
from importlib import import_module
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from post_training import gap, learner
from tiny_models import grpo

import rlnn_mlx
import rlnn_torch
from rlnn_core import ConfigError, LoRAConfig, ModelError
from rlnn_core.storage.tensors import mapped

IDS = [[1, 5, 6, 13, 2, 1, 10, 9]]
LORA = {"lora": LoRAConfig(rank=2, alpha=6.0), "learning_rate": 0.02, "use_compile": False}


def base(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def logits(model):
    return model.eval()(torch.tensor(IDS)).logits.detach().float().numpy()


def as_exported(agent, folder):
    agent.export(folder)
    return logits(base(folder))


def from_peft(folder, tiny, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
    model = peft.get_peft_model(base(tiny()), config)
    model.save_pretrained(folder)
    return model


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("phi3", "gpt2"))]
)
def test_peft_and_mlx_lm_load_the_adapter(rl, family, tiny, tmp_path):
    from mlx_lm import load

    if (family, rl.ENGINE.name) == ("gpt2", "jax"):
        family = "qwen3"
    agent = learner(rl, "SFT", tiny(family), LORA).learn(2)
    wanted = as_exported(agent, tmp_path / "merged")
    assert np.abs(wanted - logits(base(tiny(family)))).max() > 0.05
    agent.export(tmp_path / "peft", adapter=True)
    np.testing.assert_allclose(
        logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")), wanted, atol=1e-4
    )
    agent.config = type(agent.config)(**{**vars(agent.config), "adapter_format": "mlx-lm"})
    agent.export(tmp_path / "mlx", adapter=True)
    again = learner(rl, "SFT", tmp_path / "mlx")
    assert gap(again.weights(), agent.weights()) == 0
    if family == "llama":  # mlx-lm itself misreads the others' tiny settings.
        theirs, _ = load(tmp_path / "merged")
        adapted, _ = load(tmp_path / "merged", adapter_path=tmp_path / "mlx")
        twice = peft.PeftModel.from_pretrained(base(tmp_path / "merged"), tmp_path / "peft")
        ids = import_module("mlx.core").array(IDS)
        np.testing.assert_allclose(
            np.array(adapted(ids) - theirs(ids)), logits(twice) - wanted, atol=1e-4
        )


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["v_proj"], "layers_to_transform": [1], "use_rslora": True},
    ],
)
def test_pefts_adapter_loads_and_goes_on_training(rl, settings, tiny, tmp_path):
    wanted = logits(from_peft(tmp_path / "adapter", tiny, **settings))
    agent = learner(rl, "SFT", tmp_path / "adapter", {"use_compile": False})
    np.testing.assert_allclose(as_exported(agent, tmp_path / "merged"), wanted, atol=1e-4)
    assert all(".lora_" in name for name in agent.weights())


def test_what_is_not_plain_lora_is_refused(tiny, tmp_path):
    from_peft(tmp_path / "dora", tiny, use_dora=True)
    from_peft(tmp_path / "head", tiny, modules_to_save=["lm_head"])
    from_peft(tmp_path / "plain", tiny)
    for name, words in (("dora", "use_dora=True"), ("head", "lm_head.weight, which is no LoRA")):
        with pytest.raises(ModelError, match=words):
            learner(rlnn_torch, "SFT", tmp_path / name)
    with pytest.raises(ConfigError, match=r"lora\.rank is 2, but the adapter .* has 3"):
        learner(rlnn_torch, "SFT", tmp_path / "plain", LORA)
    with pytest.raises(ValueError, match="is no adapter; export the whole model"):
        learner(rlnn_torch, "SFT", tiny()).export(tmp_path / "none", adapter=True)
    config = tmp_path / "plain/adapter_config.json"
    config.write_text(config.read_text().replace(tiny(), tiny("gemma")))
    with pytest.raises(ModelError, match="does not fit"):
        learner(rlnn_torch, "SFT", tmp_path / "plain")


@pytest.mark.slow_on("jax")
def test_an_export_can_be_bfloat16(rl, tiny, tmp_path):
    agent = learner(rl, "SFT", tiny(), {"export_dtype": "bfloat16"})
    before = agent.weights()
    agent.export(tmp_path / "out")
    _, stored = mapped(tmp_path / "out/model.safetensors", ModelError)
    assert {x.dtype for x in stored.values()} == {np.dtype(np.uint16)}
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    np.testing.assert_allclose(
        logits(base(tmp_path / "out", dtype="float32")), logits(base(tiny())), atol=0.05
    )
    assert gap(before, agent.weights()) == 0


def test_a_transformers_model_and_tokenizer_train_in_place(tiny):
    model, tokenizer = base(tiny()), transformers.AutoTokenizer.from_pretrained(tiny())
    usual = {"model_name": rlnn_torch.GRPOConfig.model_name}
    own = grpo(rlnn_torch, usual["model_name"], model=model, tokenizer=tokenizer).learn(2)
    assert gap(own.weights(), grpo(rlnn_torch, tiny()).learn(2).weights()) == 0
    assert np.abs(logits(model) - logits(base(tiny()))).max() > 0.05


def test_a_plain_model_brings_its_stop_tokens_and_its_odd_adapters(tiny, tmp_path):
    model = from_peft(tmp_path / "start", tiny, alpha_pattern={"v_proj": 64})
    model.generation_config.eos_token_id, model.get_base_model().name_or_path = [2, 10], "org/name"
    parts = {"model": model, "tokenizer": transformers.AutoTokenizer.from_pretrained(tiny())}
    agent = learner(rlnn_torch, "SFT", rlnn_torch.SFTConfig.model_name, **parts)
    assert agent.tokenizer.stop_ids == (2, 10)
    with pytest.raises(ValueError, match="have alpha_pattern"):
        agent.export(tmp_path / "end", adapter=True)


def test_a_peft_model_trains_in_place(tiny, tmp_path):
    model = from_peft(tmp_path / "start", tiny)
    before = logits(model)
    own = learner(rlnn_torch, "DPO", rlnn_torch.DPOConfig.model_name, model=model).learn(2)
    assert (
        gap(own.weights(), learner(rlnn_torch, "DPO", tmp_path / "start").learn(2).weights()) < 1e-6
    )
    own.export(tmp_path / "end", adapter=True)
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "end")
    assert np.abs(logits(again) - logits(model)).max() < 1e-5 < np.abs(logits(model) - before).max()


@pytest.mark.parametrize("rank", [0, 2])
def test_an_mlx_lm_model_and_tokenizer_train(rank, tiny, tmp_path):
    from mlx_lm import load

    settings = {"lora": LoRAConfig(rank=rank), "use_compile": False}
    loaded = learner(rlnn_mlx, "SFT", tiny("qwen2"), settings)
    loaded.export(folder := Path(tmp_path, "as mlx-lm reads it"))
    model, tokenizer = load(folder)
    own = learner(
        rlnn_mlx, "SFT", rlnn_mlx.SFTConfig.model_name, settings, model=model, tokenizer=tokenizer
    )
    assert own.learn(1).step() == pytest.approx(loaded.learn(1).step(), rel=1e-4)
    np.testing.assert_allclose(
        as_exported(own, tmp_path / "a"), as_exported(loaded, tmp_path / "b"), atol=1e-3
    )
