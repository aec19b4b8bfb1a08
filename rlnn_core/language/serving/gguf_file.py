"""An exported model as the GGUF file that llama.cpp samples token ids from.

Its vocabulary is made up, because llama.cpp gives no probability for a token that ends inside a
UTF-8 character. So the file is of no use for text.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError, require_extra
from rlnn_core.language.model.architecture import layer_windows, text_settings
from rlnn_core.language.model.rotary import rope_parameters, rotation
from rlnn_core.language.model.weight_files import weights_on_disk
from rlnn_core.storage.tensors import OnDisk, as_float32

_FAMILIES = ("llama", "qwen2", "qwen3")
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<EOT>")
"""llama.cpp stops at the tokens that are spelt so."""
_INTERLEAVED = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def require_convertible(folder: Path, stop_ids: Sequence[int]) -> dict[str, Any]:
    """Gives the model's settings."""
    require_extra("llama-cpp", "gguf")
    settings = text_settings(folder)
    family, depth = settings["model_type"], settings.get("num_hidden_layers", 0)
    if family not in _FAMILIES or any(layer_windows(settings, depth)):
        raise ModelError(
            f"rlnn gives llama.cpp only {', '.join(_FAMILIES)} models with no sliding window, and "
            f"not this {family}; use vLLM"
        )
    if rotation(settings, "full_attention", _head_size(settings)).magnitude != 1:
        raise ModelError("rlnn gives llama.cpp no model with YaRN or LongRoPE; use vLLM")
    if not 0 < len(stop_ids) <= len(_ENDS):
        raise ModelError(f"llama.cpp needs from 1 to {len(_ENDS)} stop tokens, got {len(stop_ids)}")
    return settings


def write_gguf(folder: Path, path: Path, stop_ids: Sequence[int]) -> None:
    settings = require_convertible(folder, stop_ids)
    import gguf

    family, size = settings["model_type"], _head_size(settings)
    writer = gguf.GGUFWriter(path, family)
    _describe(writer, settings, stop_ids)
    kind = getattr(gguf.MODEL_ARCH, family.upper())
    names = gguf.get_tensor_name_map(kind, settings["num_hidden_layers"])
    stored = weights_on_disk(folder)
    for name, x in stored.items():
        is_narrow = x.dtype == "<u2" and len(x.shape) > 1
        writer.add_tensor_info(
            names.get_name(name, (".weight", ".bias")),
            x.shape,
            np.dtype(np.float32),
            int(np.prod(x.shape)) * (2 if is_narrow else 4),
            gguf.GGMLQuantizationType.BF16 if is_narrow else None,
        )
    # Llama 3 slows some of its rotations.
    plain = rope_parameters(settings, "full_attention")["rope_theta"] ** -(
        np.arange(0, size, 2) / size
    )
    slowing = (plain / rotation(settings, "full_attention", size).frequencies).astype(np.float32)
    if is_slowed := not np.allclose(slowing, 1):
        writer.add_tensor_info("rope_freqs.weight", slowing.shape, slowing.dtype, slowing.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, x in stored.items():
            writer.write_tensor_data(_arranged(name, x, settings))
        if is_slowed:
            writer.write_tensor_data(slowing)
    finally:
        writer.close()


def _describe(writer: Any, settings: dict[str, Any], stop_ids: Sequence[int]) -> None:
    size = _head_size(settings)
    writer.add_context_length(settings["max_position_embeddings"])
    writer.add_embedding_length(settings["hidden_size"])
    writer.add_block_count(settings["num_hidden_layers"])
    writer.add_feed_forward_length(settings["intermediate_size"])
    writer.add_head_count(settings["num_attention_heads"])
    writer.add_head_count_kv(settings["num_key_value_heads"])
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope_parameters(settings, "full_attention")["rope_theta"])
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    ends = dict(zip(stop_ids, _ENDS, strict=False))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([ends.get(x, f"[{x}]") for x in range(settings["vocab_size"])])
    writer.add_eos_token_id(stop_ids[0])
    writer.add_add_bos_token(False)


def _arranged(name: str, stored: OnDisk, settings: dict[str, Any]) -> HostArray:
    """llama.cpp's Llama turns neighbouring features together, and transformers' the two halves."""
    x = stored.view()
    x = x if x.dtype == np.uint16 and x.ndim > 1 else as_float32(x)
    if settings["model_type"] != "llama" or (layer := name.split(".")[-2]) not in _INTERLEAVED:
        return x
    halves = x.reshape(settings[_INTERLEAVED[layer]], 2, -1, *x.shape[1:])
    return halves.swapaxes(1, 2).reshape(x.shape)


def _head_size(settings: dict[str, Any]) -> int:
    size: int = (
        settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    )
    return size
