"""Each family on each backend gives the logits of transformers, or is refused with the reason."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from against_transformers import (
    PROMPTS,
    SEQUENCES,
    TEMPERATURE,
    assert_scores,
    in_transformers,
    learner,
)
from tiny_models import actor

from rlnn_core import LoRAConfig, ModelError, Sampling
from rlnn_core.language.model.forward import Sequences
from rlnn_jax.language.architecture import FAMILIES as ON_JAX
from rlnn_mlx.language.families import CHECKED as ON_MLX

BACKENDS = {"torch": "Torch", "jax": "JAX", "mlx": "MLX"}
NO_DECODER = "own decoder computes"


class Row(NamedTuple):
    """For each backend, None if it takes the family, and otherwise words of its refusal."""

    title: str
    torch: str | None = None
    jax: str | None = None
    mlx: str | None = None


TABLE = {
    "llama": Row("Llama, with Llama 3's rotary scaling"),
    "mistral": Row("Mistral, with a sliding window"),
    "qwen2": Row("Qwen2 and Qwen2.5"),
    "qwen2-window": Row("Qwen2, with a window in some layers"),
    "qwen3": Row("Qwen3"),
    "qwen3-yarn": Row("Qwen3, with YaRN"),
    "smollm3": Row("SmolLM3"),
    "phi3": Row("Phi-3 and Phi-4, with a window and partial rotation"),
    "phi3-longrope": Row("Phi-3, with LongRoPE"),
    "gemma": Row("Gemma", jax=NO_DECODER),
    "gemma2": Row("Gemma 2, with capped logits"),
    "gemma3_text": Row("Gemma 3"),
    "gemma3": Row("Gemma 3, beside a vision tower"),
    "granite": Row("Granite, with scaled logits"),
    "cohere": Row("Command R, with scaled logits", jax=NO_DECODER),
    "olmo2": Row("OLMo 2", jax=NO_DECODER),
    "starcoder2": Row("StarCoder2", jax=NO_DECODER),
    "gpt2": Row("GPT-2", jax=NO_DECODER),
    "gpt_neox": Row("GPT-NeoX and Pythia", jax=NO_DECODER, mlx="use Torch"),
    "mpt": Row("MPT, with ALiBi", jax=NO_DECODER, mlx="not supported"),
    "mixtral": Row("Mixtral", jax=NO_DECODER),
    "qwen2_moe": Row("Qwen2 MoE", jax=NO_DECODER),
    "qwen3_moe": Row("Qwen3 MoE, with YaRN", jax=NO_DECODER),
    "olmoe": Row("OLMoE", jax=NO_DECODER),
    "qwen3_5_text": Row("Qwen3.5, with recurrent layers", jax=NO_DECODER),
    "qwen3_5": Row("Qwen3.5, beside a vision tower", jax=NO_DECODER),
    "qwen3_5_moe_text": Row("Qwen3.5 MoE", jax=NO_DECODER),
    "qwen3_5_moe": Row("Qwen3.5 MoE, beside a vision tower", jax=NO_DECODER),
    "qwen3_next": Row("Qwen3-Next", jax=NO_DECODER),
    "lfm2": Row("LFM2, with convolutions", jax=NO_DECODER),
    "mamba": Row("Mamba", "has recurrent layers", NO_DECODER, "has recurrent layers"),
}
QUICK = {
    *(("gemma2", "torch"), ("qwen3_5_text", "torch")),
    *(("gemma2", "mlx"), ("qwen3_moe", "mlx"), ("gpt2", "mlx"), ("gpt2", "jax")),
}
CELLS = [
    pytest.param(*cell, marks=[] if cell in QUICK else [pytest.mark.slow])
    for cell in ((family, backend) for family in TABLE for backend in BACKENDS)
]


@pytest.mark.parametrize(("family", "backend"), CELLS)
def test_a_cell(tiny, tmp_path, family, backend):
    if words := getattr(TABLE[family], backend):
        with pytest.raises(ModelError, match=words):
            learner(backend, tiny(family))
        return
    agent, base = learner(backend, tiny(family), lora=LoRAConfig(2)), in_transformers(tiny(family))
    role, rng = actor(agent), np.random.default_rng(0)
    before = role.replica.score(SEQUENCES, entropy=True)
    assert_scores(before, base)

    sampling = Sampling(5, (), TEMPERATURE)
    drawn = role.replica.generate(PROMPTS, sampling, rng.random((4, 5), np.float32))
    assert_scores([drawn.log_probs], base, Sequences(PROMPTS, drawn.token_ids))

    if backend != "jax":  # Where all families share one decoder, whose gradient has its own test.
        assert agent.step()["grad_norm"] > 0
    role.set_weights(
        {k: 0.03 * rng.standard_normal(x.shape, np.float32) for k, x in agent.weights().items()}
    )
    after = role.replica.score(SEQUENCES, entropy=True)
    assert np.abs(after[0] - before[0]).max() > 0.02
    agent.export(tmp_path / "model")
    assert_scores(after, in_transformers(tmp_path / "model"))


def test_the_docs_print_this_table():
    lines = ["| Family | `model_type` | Torch | JAX | MLX |", "|---|---|---|---|---|"]
    for family, (title, *refusals) in TABLE.items():
        cells = " | ".join("refused" if words else "yes" for words in refusals)
        lines.append(f"| {title} | `{family.partition('-')[0]}` | {cells} |")
    table = "\n".join(lines)
    assert f"\n\n{table}\n\n" in (Path(__file__).parents[2] / "docs/models.md").read_text(), table


def test_each_family_that_a_backend_vouches_for_is_in_the_table():
    for backend, families in (("jax", ON_JAX), ("mlx", ON_MLX)):
        taken = {name for name, row in TABLE.items() if not getattr(row, backend)}
        assert set(families) <= taken
