"""The ways in which a model could differ from transformers' without a word."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from against_transformers import (
    PROMPTS,
    SEQUENCES,
    assert_scores,
    in_transformers,
    learner,
    plain_scores,
)
from safetensors.numpy import load_file, save_file
from tiny_models import FULL, SLIDING, actor, write_model

from rlnn_core import LoRAConfig, Loss, ModelError, Sampling
from rlnn_core.language.model import packing
from rlnn_core.language.model.forward import Sequences
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.protocols import LoadOptions


def edited(source, folder, weights=lambda stored: None, config=lambda settings: None):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    stored = load_file(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    weights(stored)
    config(settings)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def scores(agent):
    return actor(agent).replica.score(SEQUENCES, entropy=True)


def headless(rl, folder, bfloat16=False):
    return rl.ENGINE.language_model(Path(folder), LoadOptions(LoRAConfig(), bfloat16, True), "cpu")


def summed(log_probs, mask, tables, numbers):
    return Loss(log_probs.sum(), {})


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        ("torch", "qwen3_5_text"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((b, f) for b in ("torch", "jax", "mlx") for f in ("gemma2", "granite")),
                *(("jax", "phi3"), ("torch", "lfm2"), ("mlx", "lfm2"), ("mlx", "qwen3_5_text")),
            ]
        ),
    ],
)
def test_the_gradient_passes_through_caps_windows_and_recurrent_states(tiny, backend, family):
    role, model = actor(learner(backend, tiny(family))), in_transformers(tiny(family))
    role.step(summed, SEQUENCES, [range(len(PROMPTS))], {}, {}, 0.0)
    state = role.state(True)
    model.get_input_embeddings().padding_idx = None
    plain_scores(model, SEQUENCES)[0].sum().backward()
    for name, weight in model.named_parameters():
        ours, expected = 10 * state[f"adam.m.{name}"].squeeze(), weight.grad.squeeze()
        np.testing.assert_allclose(ours, expected, atol=1e-4 * expected.abs().max(), err_msg=name)


@pytest.mark.slow_on("jax", "mlx")
def test_a_cap_too_wide_to_show_in_bfloat16_is_still_found(rl, tmp_path):
    folder = write_model(tmp_path, "gemma2", final_logit_softcapping=30.0)
    agent = learner(rl.ENGINE.name, folder, dtype="bfloat16", lora=LoRAConfig(2))
    assert LogitTransform.of(agent.model) == LogitTransform(1.0, 30.0)


@pytest.mark.parametrize(
    "finish", [lambda x: x + 1, lambda x: np.clip(x, -30, 30), lambda x: x[..., 1:], np.negative]
)
def test_any_other_treatment_of_the_logits_is_refused(finish):
    with pytest.raises(ModelError, match="more to its logits"):
        LogitTransform.measure(finish, 16)


def test_a_scale_and_a_cap_together_meet_the_same_support_in_sampler_and_loss(tiny):
    first = learner("torch", tiny("gemma2"))
    first.model.logit_transform = lambda: (0.5, 1.5)
    config = type(first.config)(**{**vars(first.config), "top_k": 4})
    replica = type(actor(first).replica)(first.runtime, first.model, config)
    uniform = np.random.default_rng(0).random((4, 5), np.float32)
    drawn = replica.generate(PROMPTS, Sampling(5, (), config.temperature, 4), uniform)
    (scored,) = replica.score(Sequences(PROMPTS, drawn.token_ids))
    np.testing.assert_allclose(scored, drawn.log_probs, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("qwen3", "model.layers.0.self_attn.q_norm.weight"),
    ],
)
def test_a_missing_weight_is_refused_in_a_reward_model_too(rl, tiny, tmp_path, family, lost):
    folder = edited(tiny(family), tmp_path, lambda stored: stored.pop(lost))
    with pytest.raises(ModelError, match=lost):
        learner(rl.ENGINE.name, folder)
    with pytest.raises(ModelError, match=lost.removeprefix("model.")):
        headless(rl, folder)


def test_an_untied_head_must_be_stored(rl, tiny, tmp_path):
    folder = edited(
        tiny("gemma3_text"), tmp_path, config=lambda x: x.update(tie_word_embeddings=False)
    )
    with pytest.raises(ModelError, match=r"lacks the weight lm_head\.weight"):
        learner(rl.ENGINE.name, folder)


@pytest.mark.slow
def test_a_tied_head_that_is_stored_otherwise_is_not_dropped(rl, tiny, tmp_path):
    folder = edited(tiny(), tmp_path, config=lambda x: x.update(tie_word_embeddings=True))
    if rl.ENGINE.name == "mlx":
        with pytest.raises(ModelError, match="is not its embedding"):
            learner("mlx", folder)
    else:
        assert_scores(scores(learner(rl.ENGINE.name, folder)), in_transformers(folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "phi3", "qwen3_moe", "gpt2"])
def test_a_classifiers_hidden_states_are_those_of_transformers(rl, tiny, tmp_path, family):
    if rl.ENGINE.name == "jax" and family in ("qwen3_moe", "gpt2"):
        pytest.skip("the table refuses it")
    kind = transformers.AutoModelForSequenceClassification
    classifier = kind.from_pretrained(tiny(family), num_labels=1).eval()
    classifier.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = np.stack([classifier.base_model(torch.tensor([x]))[0][0, -1] for x in PROMPTS])
    runtime = rl.ENGINE.runtime()
    for bfloat16 in (False, True):
        if bfloat16 and (rl.ENGINE.name, family) == ("mlx", "qwen3_moe"):
            with pytest.raises(ModelError, match="only with dtype='float32'"):
                headless(rl, tmp_path, bfloat16)
            continue
        model = runtime.adopt(headless(rl, tmp_path, bfloat16), "model")
        last = runtime.stage(
            lambda *x: packing.prompt_states(rl.ENGINE, *x, 0)[0], model, compiled=False
        )(packing.pack(PROMPTS, [[0]] * 4))
        error = np.abs(rl.ENGINE.to_numpy(last) - expected).max()
        assert 1e-4 < error < 0.5 if bfloat16 else error < 1e-4


@pytest.mark.slow
def test_a_config_in_the_spelling_of_transformers_4_is_read_alike(rl, tiny, tmp_path):
    def older(settings):
        for key in ("rope_parameters", "layer_types", "rms_norm_eps", "hidden_activation"):
            del settings[key]
        settings.update(rope_local_base_freq=20.0, sliding_window_pattern=2)
        settings.update(rope_scaling={"rope_type": "linear", "factor": 8.0})

    folder = edited(tiny("gemma3_text"), tmp_path, config=older)
    assert_scores(scores(learner(rl.ENGINE.name, folder)), in_transformers(folder))


WITHIN_MLX_LM = {
    "phi3": {"sliding_window": None},
    "gemma3_text": {"hidden_size": 64, "layer_types": [SLIDING, FULL]},
    "gpt2": {"n_ctx": None},
    "qwen3_moe": {"rope_parameters": {"rope_theta": 50.0}},
    "qwen3_5": {},
}
"""Without what mlx-lm itself computes otherwise than transformers."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, backend) for family in ("phi3", "gemma3_text") for backend in ("torch", "jax")),
        *(("qwen3_moe", "torch"), ("qwen3_5", "torch")),
        *((family, "mlx") for family in WITHIN_MLX_LM),
    ],
)
def test_mlx_lm_and_rlnn_read_a_fully_trained_export(tmp_path, family, backend):
    folder = write_model(tmp_path / "base", family, **WITHIN_MLX_LM[family])
    agent = learner(backend, folder).learn(1)
    agent.export(tmp_path / "model")
    model, ids = in_transformers(tmp_path / "model"), [PROMPTS[2]]
    assert_scores(scores(agent), model)
    assert_scores(scores(learner("mlx", tmp_path / "model")), model)
    logits = mlx_lm.load(str(tmp_path / "model"))[0](mx.array(ids))
    np.testing.assert_allclose(logits, model(torch.tensor(ids)).logits.detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_5"])
def test_a_model_that_mlx_lm_quantised_exports_for_transformers(tiny, tmp_path, family):
    def as_on_the_hub(settings):
        settings.get("text_config", {})["full_attention_interval"] = 2

    source = edited(tiny(family), tmp_path / "base", config=as_on_the_hub)
    mlx_lm.convert(str(source), str(tmp_path / "4bit"), quantize=True, dtype="float32")
    agent = learner("mlx", tmp_path / "4bit").learn(1)
    agent.export(tmp_path / "model")
    assert_scores(scores(agent), in_transformers(tmp_path / "model"))


@pytest.mark.parametrize(
    ("backend", "family", "changes", "words"),
    [
        ("jax", "llama", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("mlx", "llama", {"hidden_act": "relu"}, "ignores hidden_act=relu"),
        ("mlx", "gemma3_text", {"final_logit_softcapping": 9.0}, "ignores final_logit"),
        (
            "mlx",
            "gpt_neox",
            {"rope_parameters": {"rope_theta": 9.0, "partial_rotary_factor": 0.5}},
            "ignores partial",
        ),
        ("mlx", "granitemoe", {}, "could not read an export"),
    ],
)
def test_what_a_backend_would_compute_otherwise_is_refused(
    tmp_path, backend, family, changes, words
):
    with pytest.raises(ModelError, match=words):
        learner(backend, write_model(tmp_path, family, **changes))


def test_mlx_warns_of_a_family_outside_the_table(tmp_path, caplog):
    learner("mlx", write_model(tmp_path, "stablelm"))
    assert "has not compared mlx-lm's stablelm" in caplog.text


@pytest.mark.parametrize("backend", ["torch", "mlx"])
@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("phi3", "qkv_proj o_proj gate_up_proj down_proj"),
        ("gpt2", "c_attn c_proj c_fc"),
        ("mixtral", "q_proj k_proj v_proj o_proj"),
        (
            "qwen3_5_text",
            "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj "
            "in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj",
        ),
    ],
)
def test_the_default_targets_are_a_familys_own_layers(tiny, backend, family, layers):
    adapters = learner(backend, tiny(family), lora=LoRAConfig(2)).weights()
    assert {name.split(".")[-2] for name in adapters} == set(layers.split())
