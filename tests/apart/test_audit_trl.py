"""The faults that `rlnn audit trl` reports, each on TRL alone."""

import math

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from apart.confirming import Confirmations
from trl.trainer import utils

confirms = Confirmations()
LOSS_TYPES = ("dapo", "bnpo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")


@pytest.fixture
def trainer(tmp_path):
    def make(reward=lambda completions, **_: [0.7] * len(completions), **settings):
        words = tokenizers.models.WordLevel({"pad": 0, "end": 1, "a": 2}, unk_token="a")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
        )
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
        cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        made = trl.GRPOTrainer(
            transformers.LlamaForCausalLM(config),
            reward_funcs=reward,
            args=trl.GRPOConfig(tmp_path, max_completion_length=2, **cpu, **settings),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["a"] * 8}),
            processing_class=tokenizer,
        )
        made.model.train()
        made.current_gradient_accumulation_steps = 1
        return made

    return make


def test_every_failure_is_confirmed():
    confirms.cover_the_audit()
