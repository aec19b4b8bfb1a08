"""A Hugging Face model's files: finding them, and reading what all backends need of them."""

import json
from pathlib import Path
from typing import Any

from rlnn_core.errors import ConfigError, ModelError, require_extra
from rlnn_core.language.model.architecture import older_keys, text_settings

_NEEDED = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
ADAPTER_CONFIG, GENERATION_CONFIG = "adapter_config.json", "generation_config.json"
_LIMITS = ("max_position_embeddings", "n_positions")
_TRAINED_LENGTH = "original_max_position_embeddings"
_ONLY_WRAPPED = ("qwen3_5_text", "qwen3_5_moe_text")
"""mlx-lm knows these only as the `text_config` of another, which transformers also reads."""


def find_model(name: str, *, revision: str | None = None, setting: str = "model_name") -> Path:
    """A local folder, or else the hub's model or adapter of that name, downloaded once."""
    folder = _found(
        setting, name, [*_NEEDED, "model*.safetensors", "adapter*.safetensors"], revision
    )
    if is_adapter(folder):
        return folder.absolute()
    if not (folder / "config.json").exists() and (folder / "config.resolved.json").exists():
        raise ModelError(f"{setting} {name!r} is a run folder; name its model/ or its adapter/")
    read_config(folder)
    if not any(folder.glob("model*.safetensors")):
        raise ModelError(f"{setting} {name!r} has no model*.safetensors; convert its weights")
    return folder.absolute()


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not any(folder.glob("model*.safetensors"))


def find_tokenizer(name: str) -> Path:
    return _found("tokenizer", name, _NEEDED)


def _found(setting: str, name: str, files: list[str], revision: str | None = None) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        if revision is not None:
            raise ConfigError(
                f"revision={revision!r} chooses among a hub model's versions, but {setting} "
                f"{name!r} is a local folder; leave revision out"
            )
        return folder
    require_extra("llm", "huggingface_hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=files, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:
        # The hub's first line is only a status code. The reason follows it.
        reason = error.__cause__ if isinstance(error.__cause__, GatedRepoError) else error
        cause = " ".join(str(reason).split())
        if isinstance(reason, GatedRepoError):
            raise ModelError(
                f"{setting} {name!r} is gated: ask for access on its page of the hub, and log in "
                f"with `hf auth login` or set HF_TOKEN. The hub said: {cause}"
            ) from error
        if isinstance(error, RevisionNotFoundError):
            raise ModelError(f"{setting} {name!r} has no revision {revision!r}: {cause}") from error
        raise ModelError(
            f"{setting} {name!r} is neither a folder (there is no {folder.absolute()}) nor a "
            f"model that the hub gave: {cause}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the model's {path}: {error}") from error
    if not isinstance(document, dict):
        raise ModelError(f"the model's {path} is not a JSON object")
    return document


def read_config(folder: Path) -> dict[str, Any]:
    """With some settings also under their older keys, for mlx-lm."""
    return _with_older_keys(read_json(folder / "config.json"))


def _with_older_keys(config: dict[str, Any]) -> dict[str, Any]:
    if isinstance(text := config.get("text_config"), dict):
        return config | {"text_config": _with_older_keys(text)}
    return config | {key: x for key, x in older_keys(config).items() if config.get(key) is None}


def text_only_config(folder: Path) -> dict[str, Any]:
    """For an export without a vision tower, whose weights transformers would draw at random."""
    config = read_config(folder)
    if "text_config" not in config:
        return config
    text, kinds = _with_older_keys(text_settings(folder)), config.get("architectures") or ()
    text["architectures"] = [kind.replace("ConditionalGeneration", "CausalLM") for kind in kinds]
    text["eos_token_id"] = config.get("eos_token_id") or text.get("eos_token_id")
    return text


def write_config(config: dict[str, Any], folder: Path, dtype: str = "float32") -> None:
    """For weights that are saved whole."""
    plain = _unquantized(config, dtype)
    if (family := plain.get("model_type")) in _ONLY_WRAPPED:
        outer = ("architectures", "dtype", "eos_token_id", "tie_word_embeddings")
        shared = {key: plain[key] for key in outer if plain.get(key) is not None}
        plain = {"model_type": family.removesuffix("_text"), **shared, "text_config": plain}
    (folder / "config.json").write_text(json.dumps(plain, indent=2))


def _unquantized(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    dropped = ("quantization", "quantization_config", "torch_dtype")
    plain = {key: value for key, value in config.items() if key not in dropped}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = _unquantized(text, dtype)
    return plain | {"dtype": dtype}


def stop_ids_in(folder: Path) -> list[int]:
    paths = (folder / name for name in ("config.json", GENERATION_CONFIG))
    return [
        x for path in paths if path.exists() for x in as_ids(read_json(path).get("eos_token_id"))
    ]


def as_ids(named: int | list[int] | None) -> list[int]:
    return named if isinstance(named, list) else [] if named is None else [named]


def padding_id(config: dict[str, Any]) -> int | None:
    pad: int | None = (config.get("text_config") or config).get("pad_token_id")
    return pad


def frozen_padding_id(config: dict[str, Any]) -> int | None:
    """The token whose embedding transformers does not train. A few older families have none."""
    is_older = config.get("model_type") in ("gpt2", "gpt_neox", "gptj", "mpt", "falcon", "bloom")
    return None if is_older else padding_id(config)


def is_quantized(config: dict[str, Any]) -> bool:
    return bool(config.get("quantization") or config.get("quantization_config"))


def longest_sequence(config: dict[str, Any]) -> int | None:
    """LongRoPE counts as a limit: past it transformers turns every token of a batch otherwise."""
    config = config.get("text_config") or config
    limits = [config.get(key) for key in _LIMITS]
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "long_factor" in rope:
        limits.append(config.get(_TRAINED_LENGTH) or rope.get(_TRAINED_LENGTH))
    return min(filter(None, limits), default=None)
