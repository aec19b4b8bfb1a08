"""Hugging Face folders small enough to train in a moment."""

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
    "gemma2": {"final_logit_softcapping": 0.5, "head_dim": 16},
}
# Prompts of unequal length. The right answer is their last digit.
ROWS = [{"prompt": "abc"[: n % 4] * (1 + n % 3) + str(n), "answer": n % 10} for n in range(40)]


def write_model(folder, family="llama"):
    # Here, so that the processes of other backends need not import them.
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(TOKENS),
        hidden_size=64,
        intermediate_size=64,
        bos_token_id=1,
        eos_token_id=END,
        pad_token_id=END,
        **sizes,
        **FAMILIES[family],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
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
    return rl.GRPO(replace(SMALL, model_name=folder, **settings or {}), **{"data": ROWS, **parts})


def actor(agent):
    return agent.executor._workers[agent.executor._primary["actor"]].model


def settings_for(kind, folder, settings=None):
    shared = {x.name: getattr(SMALL, x.name) for x in fields(LanguageConfig)}
    return kind(**{**shared, "model_name": folder, **(settings or {})})


def token_ppo(rl, folder, settings=None, **parts):
    return rl.TokenPPO(settings_for(TokenPPOConfig, folder, settings), data=ROWS, **parts)
