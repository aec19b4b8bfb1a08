"""A Hugging Face model's files: finding them, and reading what all backends need of them."""

import json
from pathlib import Path
from typing import Any

from rlnn_core.errors import ConfigError, ModelError, require_extra

_NEEDED = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_LIMITS = ("max_position_embeddings", "n_positions")


def find_model(name: str, *, revision: str | None = None) -> Path:
    """A local folder, or else the hub's model of that name, which is downloaded once."""
    folder = _found("model_name", name, [*_NEEDED, "model*.safetensors"], revision)
    read_config(folder)
    if not any(folder.glob("model*.safetensors")):
        raise ModelError(f"model_name {name!r} has no model*.safetensors; convert its weights")
    return folder.absolute()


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
    """With rotary settings also under their older keys, or mlx-lm would quietly take a default."""
    config = read_json(folder / "config.json")
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config.setdefault("rope_theta", rope.pop("rope_theta"))
        if rope.get("rope_type", "default") != "default":
            config.setdefault("rope_scaling", rope)
    return config


def write_config(config: dict[str, Any], folder: Path) -> None:
    """For weights that are saved whole, in float32."""
    dropped = ("quantization", "quantization_config", "torch_dtype")
    plain = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps({**plain, "dtype": "float32"}, indent=2))


def is_quantized(config: dict[str, Any]) -> bool:
    return bool(config.get("quantization") or config.get("quantization_config"))


def longest_sequence(config: dict[str, Any]) -> int | None:
    """A sliding window counts as a limit, since a shared prompt's padding would move it."""
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    return min(filter(None, [window, *(config.get(key) for key in _LIMITS)]), default=None)
