"""Hugging Face folders small enough to train in a moment."""

import copy
from dataclasses import fields, replace

from rlnn_core import GRPOConfig, LanguageConfig, TokenPPOConfig

SPECIAL = ["<unk>", "<turn>", "<end>"]
TOKENS = [*SPECIAL, *"0123456789abc"]
END = TOKENS.index("<end>")
TEMPLATE = (
    "{% for m in messages %}{{ '<turn>' + m.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": False, "rope_parameters": LLAMA3_ROPE},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 300.0}},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 8},
    "gpt2": {"n_ctx": 1024},
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 30.0,
    "factor": 4.0,
    "beta_fast": 2.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 40.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 4.0, 8.0, 9.0],
}
# Its square root is no bfloat16 number, and no layer is square.
GEMMA = {"hidden_size": 48, "head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 3}
GEMMA3 = GEMMA | {
    "layer_types": [SLIDING, FULL],
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 20.0},
        FULL: {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
DELTA = {
    "layer_types": [LINEAR, FULL],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 70.0, "partial_rotary_factor": 0.5},
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
# A name is a family, and after a hyphen a variant. Windows are shorter than the tests' prompts.
FAMILIES |= {
    "mistral": {"sliding_window": 3},
    "qwen2-window": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3-yarn": {"head_dim": 16, "rope_parameters": YARN, "max_position_embeddings": 128},
    "smollm3": {"no_rope_layers": [1, 0], "rope_parameters": {"rope_theta": 90.0}},
    "phi3": {
        "sliding_window": 4,
        "rope_parameters": {"rope_theta": 60.0, "partial_rotary_factor": 0.5},
    },
    "phi3-longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    "gemma": {"head_dim": 16, "hidden_size": 16},
    "gemma2": GEMMA | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": GEMMA3,
    "gemma3": {
        "text_config": GEMMA3,
        "vision_config": VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
        "mm_tokens_per_image": 4,
    },
    "granite": {
        "logits_scaling": 3.0,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.4,
    },
    "cohere": {"logit_scale": 0.4},
    "olmo2": {},
    "starcoder2": {"sliding_window": 3},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": SHARED_EXPERT,
    "qwen3_moe": EXPERTS
    | {"head_dim": 16, "rope_parameters": YARN, "max_position_embeddings": 128},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": DELTA,
    "qwen3_5": {
        "text_config": DELTA,
        "vision_config": VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4},
    },
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "lfm2": {"layer_types": ["conv", FULL], "block_auto_adjust_ff_dim": False},
    "mamba": {},
    "mpt": {},
}
FAMILIES["qwen3_5_moe"] = FAMILIES["qwen3_5"] | {"text_config": DELTA | SHARED_EXPERT}
# Prompts of unequal length. The right answer is their last digit.
ROWS = [{"prompt": "abc"[: n % 4] * (1 + n % 3) + str(n), "answer": n % 10} for n in range(40)]


def write_model(folder, family="llama", **changes):
    # Here, so that the processes of other backends need not import them.
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": len(TOKENS), "hidden_size": 64, "intermediate_size": 64}
    sizes |= {"bos_token_id": 1, "eos_token_id": END, "pad_token_id": END}
    settings = copy.deepcopy(FAMILIES.get(family, {}) | changes)
    if sees := "text_config" in settings:
        settings["text_config"] = sizes | settings["text_config"]
    config = transformers.AutoConfig.for_model(
        family.partition("-")[0], **(settings if sees else sizes | settings)
    )
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # So that no bias is 0 and no norm is 1.
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    letters = Tokenizer(
        models.BPE({token: i for i, token in enumerate(TOKENS)}, [], unk_token="<unk>")
    )
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        unk_token="<unk>",
        bos_token="<turn>",
        eos_token="<end>",
        pad_token="<end>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return str(folder)


def sevens(completions, **columns):
    """Varies within almost every group, and can be learnt in a few updates."""
    return [text.count("7") + 0.1 * len(text) for text in completions]


SMALL = GRPOConfig(
    num_generations=4,
    batch_size=2,
    gradient_accumulation_steps=1,
    max_new_tokens=5,
    eval_max_new_tokens=5,
    temperature=1.0,
    learning_rate=1e-2,
    lr_scheduler_type="constant",
    warmup_ratio=0.0,
    max_grad_norm=1e3,
    quantize_for_rollouts=False,
    rewards=("tiny_models:sevens",),
)


def grpo(rl, folder, settings=None, **parts):
    return rl.GRPO(
        replace(SMALL, **{"model_name": folder, **(settings or {})}), **{"data": ROWS, **parts}
    )


def actor(agent):
    return agent.executor._workers[agent.executor._primary["actor"]].model


def settings_for(kind, folder, settings=None):
    shared = {x.name: getattr(SMALL, x.name) for x in fields(LanguageConfig)}
    return kind(**{**shared, "model_name": folder, **(settings or {})})


def token_ppo(rl, folder, settings=None, **parts):
    return rl.TokenPPO(settings_for(TokenPPOConfig, folder, settings), data=ROWS, **parts)
