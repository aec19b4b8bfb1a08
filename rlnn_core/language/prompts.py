"""From prompts to the tokens that a model reads."""

from collections.abc import Mapping, Sequence

from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ConfigError, DataError
from rlnn_core.language.data.examples import Example, report
from rlnn_core.language.protocols import Tokenizer


def tokenized(
    examples: Sequence[Example], tokenizer: Tokenizer, config: LanguageConfig
) -> dict[str, tuple[int, ...]]:
    limit, tokens, cut = config.max_prompt_length, {}, []
    for example in examples:
        try:
            ids = tokenizer.encode(example.prompt)
        except Exception as error:
            raise DataError(f"{example.place}: cannot tokenise the prompt: {error}") from error
        if len(ids) == 0:
            raise DataError(f"{example.place}: the prompt has no tokens")
        cut += [example] * (len(ids) > limit)
        tokens[example.key] = tuple(ids[-limit:])
    report(cut, f"prompts are over max_prompt_length={limit} tokens, and keep their end")
    return tokens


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
