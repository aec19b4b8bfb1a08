"""Stages of post-training from the command line, their samples, and TRL's recipes."""

import json
import tomllib
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from post_training import CHATS, PAIRS, PROMPTS

from rlnn_core import GRPOConfig
from rlnn_core.cli.main import main
from rlnn_core.config.sources import apply_overrides, merge_file
from rlnn_core.runs.log import read_log

pytestmark = pytest.mark.usefixtures("scratch")
QUICK = ["--steps", "2", "learning_rate=0.01", "lr_scheduler_type=constant", "warmup_ratio=0"]
SAMPLING = ["num_generations=4", "max_new_tokens=9", "eval_max_new_tokens=9", "temperature=1"]
OWN = """
class Game:
    def reset(self):
        return "1"

    def step(self, text):
        return "\\x1b[2J\\n== update 9", len(text), False
"""
RECIPE = """
model_name_or_path: owner/model  # a comment
dataset_name: owner/rows
dataset_config: main
learning_rate: 1e-5
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_generations: 16
max_completion_length: 700
max_steps: 50
warmup_steps: 5
beta: 0.04
loss_type: dr_grpo
scale_rewards: false
save_strategy: no
use_peft: true
lora_r: 8
system_prompt: "Say \\"é\\"\\n"
reward_funcs: [accuracy, tag_count, my.rewards.short]
reward_weights: [2, 3, 4]
lr_scheduler_type: polynomial
use_vllm: true
push_to_hub: false
shuffle_dataset: false
"""


def train(algorithm, rows, model, backend, *words):
    Path(f"{algorithm}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ["--data", f"{algorithm}.jsonl"] * bool(rows)
    command = ["train", algorithm, *data, f"model_name={model}", "--backend", backend]
    assert main([*command, *QUICK, *words, "--out", algorithm]) == 0


def logits(model):
    return model(torch.tensor([[1, 5, 6, 2, 1, 10]])).logits.detach().numpy()


@pytest.mark.slow
def test_stages_chain_across_backends_and_peft_loads_the_last(tiny):
    train("sft", CHATS, tiny(), "mlx", "lora.rank=2", "export_merged=false")
    assert not Path("sft/model").exists()
    train("dpo", PAIRS, "sft/adapter", "jax")
    train("reward-model", PAIRS, "dpo/model", "mlx")
    train("grpo", PROMPTS, "dpo/adapter", "torch", *SAMPLING, "reward_model=reward-model/model")
    train("distill", PROMPTS, tiny(), "jax", "teacher_name=grpo/adapter", "max_new_tokens=4")
    stages = [
        logits(peft.AutoPeftModelForCausalLM.from_pretrained(f"{x}/adapter"))
        for x in ("sft", "dpo", "grpo")
    ]
    merged = transformers.AutoModelForCausalLM.from_pretrained("grpo/model")
    np.testing.assert_allclose(stages[-1], logits(merged), atol=1e-5)
    assert np.abs(np.diff(stages, axis=0)).max(axis=(1, 2, 3)).min() > 1e-3
    for run in ("distill", "reward-model", "dpo", "sft"):  # A resume changes the next one's base.
        assert main(["resume", run, "--steps", "3", "--backend", "torch"]) == 0


def test_the_best_of_a_loss_is_its_lowest(tiny, capsys):
    train("sft", CHATS, tiny(), "torch", "eval_steps=1", "--steps", "6", "learning_rate=0.05")
    scores = [x["score"] for x in read_log(Path("sft/training_log.jsonl"))]
    assert min(scores) < scores[-1]
    assert main(["eval", "sft/best"]) == 0
    assert capsys.readouterr().out.endswith(f"Held-out loss: {min(scores):.3f} (on 1 rows)\n")
    assert main(["plot", "sft"]) == 0
    assert main(["samples", "sft"]) == 2


def test_samples_are_kept_and_shown_as_text(tiny, capsys):
    Path("own.py").write_text(OWN)
    words = "environment_factory=own.py:Game", "max_new_tokens=60", "stop_strings=1,2,3,4"
    train("grpo", [], tiny(), "torch", *SAMPLING, *words, "eval_samples=3", "eval_generations=2")
    assert "(mean@2; pass@2 " in capsys.readouterr().out
    samples = read_log(Path("grpo/samples.jsonl"))
    rewards = [x["reward"] for x in samples if x["steps"] == 2]
    assert (len(samples), rewards) == (8, sorted(rewards, reverse=True))
    assert main(["samples", "grpo", "--update", "2"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith(f"== update 2, reward {rewards[0]:g} (environment {rewards[0]:g})")
    assert (shown.count("\n== "), "\x1b" in shown, "\\x1b[2J" in shown) == (3, False, True)
    Path("grpo/signature.json").unlink()
    assert main(["eval", "grpo"]) == 2
    assert "environment_factory" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trl_recipe_converts_and_lists_what_it_lost(encoding, capsys):
    Path("trl.yaml").write_text(RECIPE, encoding, newline="\r\n")
    assert main(["convert", "trl.yaml", "--out", "own.toml"]) == 0
    lost = [x.split(": ")[1] for x in capsys.readouterr().out.splitlines() if "Not carried" in x]
    assert sorted(lost) == [
        "lr_scheduler_type",
        "max_prompt_length",
        "reward_funcs",
        "shuffle_dataset",
        "use_vllm",
    ]
    config = merge_file(GRPOConfig(), "own.toml")
    wanted = {
        "model_name": "owner/model",
        "data": "owner/rows:main",
        "learning_rate": 1e-5,
        "sequences_per_update": 32,
        "max_new_tokens": 700,
        "steps": 50,
        "warmup_ratio": 0.1,
        "kl_coeff": 0.04,
        "aggregation": "dr_grpo",
        "advantage": "mean",
        "save_steps": 0,
        "rewards": ("math", "my.rewards:short"),
        "reward_weights": (2, 4),
        "seed": 42,
        "system_prompt": 'Say "é"\n',
        "temperature": 1,
        "max_grad_norm": 1,
    }
    assert {name: getattr(config, name) for name in wanted} == wanted
    assert (config.lora.rank, config.lora.alpha) == (8, 32)
    assert main(["convert", "trl.yaml", "--out", "own.toml"]) == 2


def test_a_recipe_may_be_toml_and_of_another_trainer(capsys):
    Path("a.toml").write_text('beta = 0.5\nloss_type = ["ipo"]\nld_alpha = 0.5\neval_steps = 9')
    assert main(["convert", "a.toml"]) == 0
    text = capsys.readouterr().out
    assert {"loss": "ipo", "beta": 0.5, "eval_steps": 9}.items() <= tomllib.loads(text).items()
    assert ("rlnn train dpo" in text, "Not carried over: ld_alpha" in text) == (True, True)
    Path("b.yaml").write_text("learning_rate: [")
    Path("c.yaml").write_text("learning_rate: 1")
    assert [main(["convert", x]) for x in ("b.yaml", "c.yaml")] == [2, 2]
    assert main(["config", "grpo", "num_train_epochs=2"]) == 2
    assert "rlnn convert FILE" in capsys.readouterr().err


def test_a_list_of_texts_may_be_json():
    config = apply_overrides(GRPOConfig(), [r'stop_strings=["\n", "a, b "]'])
    assert config.stop_strings == ("\n", "a, b ")
