"""Models of real shapes with random weights, and rows of an exact length for them."""

import numpy as np

from rlnn_core.language.model.weight_files import write_weights

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size")
_KEYS += ("num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "24-layer": (24, 256, 1024, 4, 2, 4096, True),
    "0.5b": (24, 896, 4864, 14, 2, 151936, True),
    "1.5b": (28, 1536, 8960, 12, 2, 151936, True),
    "7b": (28, 3584, 18944, 28, 4, 152064, False),
    "32b": (64, 5120, 27648, 40, 8, 152064, False),
}
"""All but the first are Qwen2.5's."""


def hollow_model(name):
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Config

    config = Qwen2Config(**dict(zip(_KEYS, SHAPES[name], strict=True)), dtype="bfloat16")
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def write_model(name, folder):
    import torch
    from safetensors.torch import save_file

    hollow = hollow_model(name)
    torch.manual_seed(0)
    weights = (
        (key, (0.02 * torch.randn(x.shape) + ("norm" in key)).bfloat16())
        for key, x in hollow.named_parameters()
    )
    hollow.config.save_pretrained(folder)
    write_weights(folder, weights, lambda arrays, path: save_file(arrays, path, {"format": "pt"}))


class Numbers:
    """A tokenizer whose prompts are "seed length", and that has no token to stop at."""

    stop_ids = ()

    def encode(self, prompt):
        seed, length = map(
            int, (prompt if isinstance(prompt, str) else prompt[-1]["content"]).split()
        )
        return np.random.default_rng(seed).integers(4096, size=length).tolist()

    def decode(self, token_ids):
        return " ".join(map(str, token_ids))


def rows(count, length):
    return [{"prompt": f"{seed} {length}"} for seed in range(count)]


def alternating(completions):
    """So that every row has an advantage."""
    return [index % 2 for index in range(len(completions))]
