"""The faults that `rlnn audit trl` reports, each on TRL alone."""

import math
from types import SimpleNamespace

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from confirming import Confirmations
from trl.experimental.gkd import GKDTrainer
from trl.experimental.orpo import ORPOTrainer
from trl.trainer import utils

confirms = Confirmations()


@confirms(["entropy_from_logits", "*_and_entropy/entropy"], "NaN or inf for a logit of −inf")
def test_a_ruled_out_token_makes_the_entropy_nan():
    logits = torch.tensor([[[0.0, 0.0, -math.inf]]])
    assert utils.entropy_from_logits(logits).isnan()
    assert utils.selective_log_softmax_and_entropy(logits, torch.tensor([[0]]))[1].isnan()


@confirms("GRPOTrainer/scale_rewards=group", "(a constant group) is wrong")
def test_eight_equal_rewards_each_get_an_advantage(tmp_path):
    words = tokenizers.models.WordLevel({"pad": 0, "end": 1, "a": 2}, unk_token="a")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    )
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
    cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.GRPOTrainer(
        transformers.LlamaForCausalLM(config),
        reward_funcs=lambda completions, **_: [10.1] * len(completions),
        args=trl.GRPOConfig(tmp_path, max_completion_length=2, **cpu),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["a"] * 8}),
        processing_class=tokenizer,
    )
    advantages = trainer._generate_and_score_completions([{"prompt": "a"}] * 8)["advantages"]
    assert advantages.abs().tolist() == pytest.approx([0.0094] * 8, abs=2e-4)


@confirms("ORPOTrainer", "loss is wrong")
def test_a_certain_completion_makes_orpos_loss_infinite_or_its_gradient_nan():
    trainer = SimpleNamespace(beta=0.1, accelerator=SimpleNamespace(device="cpu"))
    logits = torch.tensor([[20.0, 0.0]], requires_grad=True)
    certain, unsure = logits.log_softmax(-1)[:, 0], torch.tensor([-1.0])
    assert ORPOTrainer.odds_ratio_loss(trainer, unsure, certain)[0].isinf()
    ORPOTrainer.odds_ratio_loss(trainer, certain, unsure)[0].backward()
    assert logits.grad.isnan().all()


@confirms("GKDTrainer/*", "NaN or inf for a logit of −inf")
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_ruled_out_token_makes_equal_models_diverge_by_nan(beta):
    logits = torch.tensor([[[0.0, 0.0, -math.inf]]])
    assert GKDTrainer.generalized_jsd_loss(logits, logits, beta=beta).isnan()


def test_every_failure_is_confirmed():
    confirms.cover_the_audit()
