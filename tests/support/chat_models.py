"""A tiny model that reads any text, and a sampler that says what it is told to."""

import json
from dataclasses import replace
from pathlib import Path

from folders import ROOT
from tiny_models import SMALL

from rlnn_core import Completions

CASES = {
    case["id"]: case
    for case in json.loads((ROOT / "tests/cases/text_faults.json").read_text("utf-8"))["cases"]
}
TEMPLATE = (
    "<|bos|>{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}"
    "{% if enable_thinking %}{{ '<think>\n' }}{% endif %}{% endif %}"
)
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]


def write_chat_model(folder, template=TEMPLATE, *, classifier=False, ending=None):
    """Its tags are special tokens, its PAD ends a turn, and it puts a BOS before plain text.

    With an `ending`, that ends a turn, and `<|im_start|>` starts one.
    """
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    start, end = ("<|im_start|>", ending) if ending else ("<|start|>", "<|end|>")
    template = template and template.replace("<|start|>", start).replace("<|end|>", end)
    tokens = ["<|bos|>", start, end, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    letters.post_processor = processors.TemplateProcessing("<|bos|> $A", None, [("<|bos|>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        bos_token="<|bos|>",
        eos_token=end,
        pad_token=end,
        chat_template=template,
    )
    tokenizer.add_tokens([start, *TAGS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
        pad_token_id=2,
        num_labels=1,
        initializer_range=0.3,
    )
    torch.manual_seed(1)
    kind = "LlamaForSequenceClassification" if classifier else "LlamaForCausalLM"
    getattr(transformers, kind)(config).save_pretrained(folder)
    return Path(folder)


def saying(rl, folder, reply, rows, rewards, **settings):
    """A learner whose every completion is `reply`."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(f"{reply}<|end|>", add_special_tokens=False)
    config = replace(SMALL, model_name=str(folder), max_new_tokens=len(ids), rewards=(), **settings)
    return rl.GRPO(
        config,
        data=rows,
        eval_data=rows,
        rewards=rewards,
        sampler=lambda model, prompts, sampling, uniform: Completions([ids] * len(prompts)),
    )
