"""From mlx-lm's arrangement of weights back to the one that transformers reads."""

import re
from collections.abc import Mapping

import mlx.core as mx

from rlnn_core.errors import ModelError

_EXPERTS = re.compile(r"(.+)\.switch_mlp\.(gate_proj|up_proj|down_proj)\.(weight|bias)")
_LAYER = re.compile(r"\D+\.\d+\.")
_BUFFERS = ("inv_freq", "masked_bias", ".attn.bias", ".attention.bias")
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_CONVOLUTIONS = ("conv1d.weight", "conv.conv.weight")
_WITH_ONE_ADDED = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
"""transformers multiplies by 1 + weight in these families' norms, and mlx-lm stores that sum."""
_NORMS = ("layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight")


def published(family: str, weights: Mapping[str, mx.array]) -> dict[str, mx.array]:
    """Undoes mlx-lm's `sanitize`. It takes these too, as it takes the hub's."""
    stored: dict[str, mx.array] = {}
    for name, x in weights.items():
        if found := _EXPERTS.fullmatch(name):
            block, layer, part = found.groups()
            layer = _NUMBERED[layer] if block.endswith("block_sparse_moe") else layer
            stored |= {f"{block}.experts.{e}.{layer}.{part}": x[e] for e in range(len(x))}
        elif family == "gpt2":  # Its linear layers are stored inputs first.
            stored[name.removeprefix("model.")] = x.T if ".c_" in name else x
        elif name.endswith(_CONVOLUTIONS):
            stored[name] = x.swapaxes(1, 2)
        else:
            stored[name] = x - 1 if family in _WITH_ONE_ADDED and name.endswith(_NORMS) else x
    return stored


def with_stacked_experts(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """From either way that transformers stores experts: one by one, or joined by kind."""
    for name in list(weights):
        block, _, rest = name.partition(".experts.")
        if rest == "gate_up_proj":
            gate, up = mx.split(weights.pop(name), 2, axis=-2)
            down = weights.pop(f"{block}.experts.down_proj")
            for layer, x in (("gate", gate), ("up", up), ("down", down)):
                weights[f"{block}.switch_mlp.{layer}_proj.weight"] = x
        elif rest.startswith("0."):
            experts: list[mx.array] = []
            while (own := f"{block}.experts.{len(experts)}.{rest[2:]}") in weights:
                experts.append(weights.pop(own))
            weights[f"{block}.switch_mlp.{rest[2:]}"] = mx.stack(experts)
    return weights


def require_exportable(
    family: str, weights: Mapping[str, mx.array], source: Mapping[str, mx.array]
) -> None:
    """An untrained model's export must be its source, or transformers would draw weights anew."""
    if any(".switch_mlp." in name or name.endswith(".scales") for name in source):
        return  # mlx-lm wrote it, so it says nothing of transformers' arrangement.
    stored = published(family, weights)
    changed = [
        name
        for name, x in stored.items()
        if name not in source
        or source[name].shape != x.shape
        or (x.ndim == 1 and not mx.array_equal(x, source[name]))
    ]
    # Whole layers may go, such as those that predict further tokens, but no part of one.
    layers = {found[0] for name in stored if (found := _LAYER.match(name))}
    changed += [
        name
        for name in source.keys() - stored.keys()
        if name.startswith(tuple(layers)) and not name.endswith(_BUFFERS)
    ]
    if changed:
        raise ModelError(
            f"mlx-lm rearranges or drops {family}'s weights, such as {min(changed)}, in a way "
            "that rlnn cannot undo, so transformers could not read an export; use Torch"
        )
