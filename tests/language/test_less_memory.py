"""Checkpointed activations, a 4-bit base, narrow frozen models, and state that streams."""

import json
import logging
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from post_training import gap, gradient, learner
from tiny_models import actor, grpo, write_model

from rlnn_core import ConfigError, LoRAConfig
from rlnn_core.cli.main import main
from rlnn_core.language.model import memory_estimate, weight_files
from rlnn_core.language.model.forward import Sequences
from rlnn_core.storage import checkpoint

LORA = {"lora": LoRAConfig(rank=4)}
ROWS = Sequences([(3, 4, 5)], [[6, 7, 8, 9]])


def log_probs(agent):
    return actor(agent).replica.score(ROWS)[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        pytest.param("llama", LORA, marks=pytest.mark.slow),
        *(
            pytest.param(family, {}, marks=pytest.mark.slow)
            for family in ("gemma2", "gpt2", "gpt_neox", "qwen3_moe", "qwen3_5_text", "lfm2")
        ),
    ],
)
def test_checkpointing_gives_the_same_gradient(rl, tiny, family, settings):
    if rl.ENGINE.name == "jax" and family not in ("llama", "gemma2"):
        family = "qwen3"
    if rl.ENGINE.name == "mlx" and family == "gpt_neox":
        family = "qwen3"
    found = []
    for recomputes in (False, True):
        agent = grpo(rl, tiny(family), {**settings, "activation_checkpointing": recomputes})
        agent.learn(1 + bool(settings))  # A's first gradient is 0.
        found.append(gradient(agent))
    linear = [x for k, x in found[0].items() if any(y in k for y in ("proj", "c_fc", "dense"))]
    assert min(np.abs(x).max() for x in linear) > 0
    assert gap(*found) < 1e-5


def test_checkpointing_keeps_fewer_activations(tiny):
    import torch

    import rlnn_torch as rl

    def saved(recomputes):
        sizes = []
        agent = learner(rl, "SFT", tiny(), {"activation_checkpointing": recomputes})
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            agent.step()
        return sum(sizes)

    assert saved(True) < 0.3 * saved(False)


def test_a_model_that_cannot_checkpoint_is_refused(tiny):
    import torch

    import rlnn_torch as rl

    class Own(torch.nn.Module):
        prefill = extend = select = head = print

    with pytest.raises(ConfigError, match=r"needs your own model to have checkpoint_activations"):
        grpo(rl, tiny(), {"activation_checkpointing": True}, model=Own())


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.slow_on("mlx")
def test_a_four_bit_base_trains_and_exports_what_it_computes(rl, tiny, tmp_path, dtype):
    settings = {"load_in_4bit": True, "activation_checkpointing": True, "dtype": dtype}
    if rl.ENGINE.name == "jax":
        with pytest.raises(ConfigError, match="JAX has no load_in_4bit"):
            grpo(rl, tiny("qwen2"), settings)
        return
    agent = grpo(rl, tiny("qwen2"), settings | {"kl_coeff": 0.1})
    before, exact = log_probs(agent), log_probs(grpo(rl, tiny("qwen2")))
    assert 1e-3 < np.abs(before - exact).max() < 1
    assert agent.step()["kl"] == pytest.approx(0, abs=1e-3)
    assert all("lora_" in name for name in agent.weights())
    assert np.abs(log_probs(agent) - before).max() > 0.05
    agent.export(tmp_path / "out")
    assert "quantization" not in (tmp_path / "out/config.json").read_text()
    exported = log_probs(grpo(rl, str(tmp_path / "out")))
    np.testing.assert_allclose(exported, log_probs(agent), atol=1e-4 if dtype == "float32" else 0.1)


@pytest.mark.one_backend
def test_frozen_models_are_held_in_the_configured_dtype(rl, tiny):
    def narrow_share(model):
        if rl.ENGINE.name == "torch":
            held = list(model.parameters())
        elif rl.ENGINE.name == "jax":
            held = [x.get_value() for x in model.layers.values()]
        else:
            held = [x.weight for x in model.modules() if "weight" in x]
        return sum(x.nbytes for x in held if "bfloat16" in str(x.dtype)) / sum(
            x.nbytes for x in held
        )

    student = learner(rl, "Distill", tiny(), {"teacher_name": tiny(), "dtype": "bfloat16"})
    assert (narrow_share(student._teacher.model), narrow_share(student.model)) == (1, 0)
    if rl.ENGINE.name != "mlx":  # Its full fine-tune multiplies in float32.
        agent = learner(rl, "DPO", tiny(), {"dtype": "bfloat16"})
        assert narrow_share(agent._reference.model) > 0.8
        assert agent.step()["margin"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("settings", [{}, pytest.param(LORA, marks=pytest.mark.slow)])
@pytest.mark.slow_on("jax")
def test_a_state_in_many_files_loads_and_exports(rl, tiny, tmp_path, monkeypatch, settings):
    import torch
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(checkpoint, "FILE_BYTES", 20_000)
    monkeypatch.setattr(weight_files, "FILE_BYTES", 50_000)
    settings = {k: replace(x, rank=24) for k, x in settings.items()}
    agent, other = grpo(rl, tiny(), settings).learn(1), grpo(rl, tiny(), settings)
    agent.save(tmp_path / "saved")
    manifest = json.loads((tmp_path / "saved/checkpoint.json").read_text())
    assert (manifest["format_version"], len(manifest["arrays"]["files"]) > 5) == (2, True)
    other.load(tmp_path / "saved")
    assert gap(agent._state(), other._state()) == 0
    agent.export(tmp_path / "out")
    assert len(list(tmp_path.glob("out/model-0000?-of-0000?.safetensors"))) > 2
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(torch.arange(3, 10)[None])
    theirs = logits.logits[0].log_softmax(-1)[range(2, 6), range(6, 10)]
    np.testing.assert_allclose(log_probs(agent)[0], theirs, atol=1e-4)


@pytest.mark.one_backend
def test_saving_and_loading_hold_no_second_copy(rl, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 2**20)
    sizes = {"intermediate_size": 2048, "hidden_size": 256, "num_hidden_layers": 4}
    agent = grpo(rl, write_model(tmp_path / "model", **sizes))
    state = sum(np.asarray(x).nbytes for x in agent._state().values())
    for work in (agent.save, agent.load):
        tracemalloc.start()
        work(tmp_path / "saved")
        now, peak = tracemalloc.get_traced_memory()  # JAX keeps the arrays that it is given.
        tracemalloc.stop()
        assert peak - now < 0.3 * state


def test_the_estimate_counts_the_weights_and_names_what_would_fit(tiny, monkeypatch, caplog):
    import rlnn_torch as rl

    agent = grpo(rl, tiny(), {"kl_coeff": 0.1})
    weights = sum(x.nbytes for x in agent.weights().values())
    parts = agent._footprint.parts()
    assert [parts[x] / weights for x in list(parts)[:3]] == [1, 3, 1]
    adapted = grpo(rl, tiny(), LORA)
    adapters = sum(x.nbytes for x in adapted.weights().values())
    assert adapted._footprint.parts()["weights"] == weights + adapters
    large = agent._footprint.model._replace(depth=32, features=4096, inner=11008)
    large = large._replace(weights=7 * 10**9, matrices=[("q_proj", (4096, 4096))] * 390)
    work = memory_estimate.Work(1024, 1024, 64, samples=False)
    for gigabytes, advice in (
        (150, "with activation_checkpointing=true it would"),
        (45, "with activation_checkpointing=true lora.rank=16 it would"),
        (12, "load_in_4bit=true it would"),
        (2, "or shard=true over more devices"),
    ):
        full = replace(agent._footprint, model=large, work=work, capacity=gigabytes * 1e9)
        assert advice in full.advice()
    monkeypatch.setattr(memory_estimate, "memory_limit", lambda: 10**8)
    with caplog.at_level(logging.WARNING, "rlnn"):
        grpo(rl, tiny())
    assert "needs about 0.7 GB of the device's 0.1 GB" in caplog.text


@pytest.mark.one_backend
def test_running_out_of_memory_gives_the_advice(rl, tiny, tmp_path, monkeypatch, capsys):
    from rlnn_core.language.model.policy import LanguageRole

    def too_much(*_, **__):
        if rl.ENGINE.name == "mlx":  # On a CPU it would be granted, and never filled.
            raise RuntimeError("[metal::malloc] Attempting to allocate 4503599627370496 bytes")
        rl.ENGINE.to_numpy(rl.ENGINE.xp.ones((2**25, 2**25)))

    monkeypatch.setattr(LanguageRole, "step", too_much)
    settings = [f"model_name={tiny()}", "max_new_tokens=2", "num_generations=2", "eval_samples=1"]
    flags = ["--backend", rl.ENGINE.name, "--out", str(tmp_path / "run"), "eval_max_new_tokens=1"]
    assert main(["train", "grpo", *flags, *settings]) == 1
    said = capsys.readouterr().err
    assert said.count("this needs about 0.7 GB") == 2
    assert "error: out of memory: " in said
    assert "use shorter rows" in said
