"""From prompts to the tokens that a model reads."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ConfigError, DataError
from rlnn_core.language.chat.template import is_begun
from rlnn_core.language.cutting import shortened
from rlnn_core.language.data.examples import Example, Prompt, report
from rlnn_core.language.data.messages import text_of
from rlnn_core.language.model.tokenizer import HubTokenizer
from rlnn_core.language.protocols import Tokenizer
from rlnn_core.language.thinking import left_open

_TOKENS_IN_AN_OPENING = 32


def tokenized(
    examples: Sequence[Example], tokenizer: Tokenizer, config: LanguageConfig
) -> dict[str, tuple[int, ...]]:
    tokens: dict[str, tuple[int, ...]] = {}
    remarked: defaultdict[str, list[Example]] = defaultdict(list)
    for example in examples:
        if (key := example.key) not in tokens:
            tokens[key], remarks = prompt_tokens(example, tokenizer, config)
            for remark in remarks:
                remarked[remark].append(example)
    for remark, some in remarked.items():
        report(some, f"prompts {remark}")
    return tokens


def opening_of(example: Example, tokenizer: Tokenizer) -> str:
    """What has already been written of the model's turn, such as a template's `<think>`."""
    prompt = example.prompt
    if isinstance(tokenizer, HubTokenizer):
        return tokenizer.opening(prompt, **example.template_arguments)
    if not isinstance(prompt, str) and is_begun(prompt):
        return text_of(prompt[-1])
    try:
        return left_open(tokenizer.decode(tokenizer.encode(prompt)[-_TOKENS_IN_AN_OPENING:]))
    except (LookupError, ValueError):  # A user's tokenizer need only decode what is sampled.
        return left_open(prompt) if isinstance(prompt, str) else ""


def prompt_tokens(
    example: Example, tokenizer: Tokenizer, config: LanguageConfig
) -> tuple[tuple[int, ...], list[str]]:
    prompt, row, limit = example.prompt, example.template_arguments, config.max_prompt_length
    hub = tokenizer if isinstance(tokenizer, HubTokenizer) else None
    encode: Callable[[Prompt], list[int]] = (
        (lambda each: hub.encode(each, **row)) if hub else tokenizer.encode
    )
    try:
        ids: list[int] | None = encode(prompt)
        remarks = hub.remarks(prompt, **row) if hub else _not_passed(example, config)
        if ids is not None and len(ids) > limit:
            ids = shortened(prompt, encode, limit, hub.users_text(prompt) if hub else None)
            remarks.append(f"are over max_prompt_length={limit} tokens, and keep their end")
    except Exception as error:
        raise DataError(f"{example.place}: cannot tokenise the prompt: {error}") from error
    if ids is None:
        raise DataError(
            f"{example.place}: max_prompt_length={limit} leaves no room for the user's words "
            "beside the chat template, the system prompt and any tools; raise it"
        )
    if len(ids) == 0:
        raise DataError(f"{example.place}: the prompt has no tokens")
    return tuple(ids), remarks


def _not_passed(example: Example, config: LanguageConfig) -> list[str]:
    settings = [name for name in ("system_prompt", "chat_template_kwargs") if getattr(config, name)]
    return [
        f"go to your own tokenizer without {name}"
        for name in dict.fromkeys([*settings, *example.template_arguments])
    ]


def require_room(
    tokens: Mapping[str, Sequence[int]], limit: int | None, config: LanguageConfig
) -> None:
    prompt = max(map(len, tokens.values()))
    for name, new in (
        ("max_new_tokens", config.max_new_tokens),
        ("eval_max_new_tokens", config.eval_max_new_tokens),
    ):
        if limit is not None and prompt + new > limit:
            raise ConfigError(
                f"the longest prompt's {prompt} tokens and {name}={new} "
                f"exceed the {limit} that this model reads; lower that or max_prompt_length"
            )
