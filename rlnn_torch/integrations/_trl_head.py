"""A TRL model's loss straight from its hidden states, in place of TRL's own last layer."""

from collections.abc import Callable
from typing import Any

import torch

from rlnn_core.maths.linear_losses import linear_loss
from rlnn_core.records import Loss

_WHOLE_MODELS = ("NO", "MULTI_CPU", "MULTI_GPU")
"""Accelerate's ways to run in which every process holds all the weights."""
_LOGIT_SCALES = (
    *("logit_scale", "output_multiplier", "lm_head_multiplier"),
    *("logits_scaling", "logits_mup_width_multiplier"),
)


def is_plain(trainer: Any, *, compared_with_trls: bool) -> bool:
    """Whether the logits come from one whole linear layer, so that `loss` gives TRL's numbers.

    TRL rounds logits to the type that it multiplies in, and rlnn does not. In bfloat16 that gap
    would show as drift from old or reference log-probs of TRL's, which `compared_with_trls` marks.
    """
    model, args, ranks = _language_model(trainer), trainer.args, trainer.accelerator
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(head) is not torch.nn.Linear or type(head.weight) is not torch.nn.Parameter:
        return False
    dtype = _product_type(trainer, head)
    return (
        ranks.distributed_type in _WHOLE_MODELS
        and ranks.parallelism_config is None
        and args.n_gpu <= 1
        and ranks.state.dynamo_plugin.backend == "NO"
        and not args.torch_compile
        and not any(hasattr(x, "_hf_hook") for x in (model, head))  # Offloaded, or spread out.
        and model.base_model is not model
        and getattr(config, "unpadded_vocab_size", None) is None
        and all(getattr(config, name, None) in (None, 1) for name in _LOGIT_SCALES)
        and (dtype == torch.float32 or (dtype == torch.bfloat16 and not compared_with_trls))
    )


def loss(
    trainer: Any,
    wrapped: torch.nn.Module,
    ids: torch.Tensor,
    attended: torch.Tensor,
    mask: torch.Tensor,
    objective: Callable[[torch.Tensor], Loss[torch.Tensor]],
) -> Loss[torch.Tensor]:
    """`objective` of the log-probs of the last tokens, which `mask` covers, with their entropy."""
    model, width = _language_model(trainer), mask.shape[1]
    head, metrics = model.get_output_embeddings(), {}
    dtype = _product_type(trainer, head)

    def forward(*args: object, labels: None = None, **kwargs: object) -> torch.Tensor:
        states = model.base_model(*args, **{**kwargs, "use_cache": False}).last_hidden_state
        with torch.autocast(states.device.type, enabled=False):
            result = linear_loss(
                objective,
                states[:, -width - 1 : -1].to(dtype),
                head.weight.to(dtype),
                ids[:, -width:],
                mask,
                by_token=True,
                bias=head.bias,
                entropy=True,
                temperature=float(trainer.temperature),
                logit_cap=getattr(model.config.get_text_config(), "final_logit_softcapping", None),
            )
        metrics.update(result.metrics)
        value: torch.Tensor = result.value
        return value

    # DDP averages gradients only for what its own call returns, so the loss is made inside it.
    usual, model.forward = model.forward, forward
    try:
        with trainer.accelerator.autocast():
            return Loss(wrapped(input_ids=ids, attention_mask=attended), metrics)
    finally:
        model.forward = usual


def _language_model(trainer: Any) -> Any:
    model = trainer.model
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _product_type(trainer: Any, head: torch.nn.Linear) -> torch.dtype:
    if trainer.args.cast_lm_head_to_fp32:
        return torch.float32
    device = head.weight.device.type
    with trainer.accelerator.autocast():
        narrowed = torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if narrowed else head.weight.dtype
