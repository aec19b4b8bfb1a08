"""Scores of shared prompts of unequal length, by rlnn and by transformers."""

from importlib import import_module

import numpy as np
import torch
import transformers
from tiny_models import END, grpo

from rlnn_core.language.model.forward import Sequences

PROMPTS = [(1, 5), (1, 5), (1, 13, 14, 15, 9, 9, 4, 6, 3), (7,)]
SEQUENCES = Sequences(PROMPTS, [[3, 4, 5, 9, END], [END], [8, 8, 6], [4, 7, 4, 11, 4]])
TEMPERATURE = 0.7


def in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], "these would be drawn at random"
    return model.eval()


def plain_scores(model, sequences):
    """Log-probs and entropies of each row alone, with no cache and no padding."""
    tables = torch.zeros(2, len(sequences.prompts), sequences.width)
    for row, (prompt, completion) in enumerate(zip(*sequences[:2], strict=True)):
        ids = torch.tensor([[*prompt, *completion]])
        logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        policy = torch.distributions.Categorical(logits=logits / TEMPERATURE)
        tables[0, row, : len(completion)] = policy.log_prob(torch.tensor(completion))
        tables[1, row, : len(completion)] = policy.entropy()
    return tables


def assert_scores(ours, model, sequences=SEQUENCES):
    expected = plain_scores(model, sequences).detach().numpy()
    np.testing.assert_allclose(ours, expected[: len(ours)], rtol=0, atol=1e-4)


def learner(backend, folder, **settings):
    settings = {"temperature": TEMPERATURE, "use_compile": backend == "jax", **settings}
    return grpo(import_module(f"rlnn_{backend}"), str(folder), settings)
