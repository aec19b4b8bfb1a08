"""TRL's losses on preferences, its distillation, and its penalty on length.

Each trainer's own method runs on a stand-in for the trainer, which holds only its settings.
"""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from rlnn_conformance.peers.adapter import Entry, returning

_IGNORED_LABEL = -100
_LARGEST_IDENTITY = 5000
_BETA_OF = {"forward_kl": 0.0, "reverse_kl": 1.0}


def _trainer(**settings: Any) -> Any:
    alone = SimpleNamespace(
        device="cpu", gather=torch.as_tensor, gather_for_metrics=torch.as_tensor
    )
    return SimpleNamespace(
        model=SimpleNamespace(training=False),
        accelerator=alone,
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
        aux_loss_enabled=False,
        precompute_ref_logps=True,
        **settings,
    )


def _completions(log_probs: Any, lengths: Any = None) -> tuple[Any, dict[str, Any]]:
    """A model and its batch: a prompt of one token, and completions with these summed log-probs."""
    lengths = torch.ones(len(log_probs), dtype=torch.long) if lengths is None else lengths
    places = torch.arange(max([1, *lengths.tolist()]) + 1)
    mask = ((places > 0) & (places <= lengths[:, None])).long()
    unused = torch.zeros(mask[:, 1:].shape)
    outputs = SimpleNamespace(
        log_probs=log_probs[:, None], entropy=unused, mean_logits=unused, is_top1=unused.bool()
    )
    return returning(outputs), {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}


def _stacked(chosen: Any, rejected: Any) -> Any:
    return torch.cat([chosen.flatten(0, 1), rejected.flatten(0, 1)])


def _pairs(real: Any, arrays: tuple[Any, ...], lengths: Any = None, **settings: Any) -> Any:
    chosen, rejected, ref_chosen, ref_rejected = arrays
    model, batch = _completions(_stacked(chosen, rejected), lengths)
    batch |= {
        "ref_chosen_logps": ref_chosen.flatten(0, 1),
        "ref_rejected_logps": ref_rejected.flatten(0, 1),
    }
    plain = {"ld_alpha": None, "f_divergence_type": "reverse_kl", "use_weighting": False}
    return real(_trainer(loss_weights=[1.0], **plain, **settings), model, batch, False)


def _sigmoid(
    real: Any, *, chosen: Any, rejected: Any, ref_chosen: Any, ref_rejected: Any, beta: float
) -> Any:
    arrays = chosen, rejected, ref_chosen, ref_rejected
    return _pairs(real, arrays, loss_types=["sigmoid"], beta=beta)


def _robust(
    real: Any,
    *,
    chosen: Any,
    rejected: Any,
    ref_chosen: Any,
    ref_rejected: Any,
    beta: float,
    label_smoothing: float,
) -> Any:
    arrays = chosen, rejected, ref_chosen, ref_rejected
    return _pairs(real, arrays, loss_types=["robust"], beta=beta, label_smoothing=label_smoothing)


def _ipo(
    real: Any,
    *,
    chosen: Any,
    rejected: Any,
    ref_chosen: Any,
    ref_rejected: Any,
    chosen_lengths: Any,
    rejected_lengths: Any,
    beta: float,
) -> Any:
    arrays = chosen, rejected, ref_chosen, ref_rejected
    lengths = _stacked(chosen_lengths, rejected_lengths)
    return _pairs(real, arrays, lengths, loss_types=["ipo"], beta=beta)


def _simpo(
    real: Any, *, chosen: Any, rejected: Any, beta: float, margin: float, label_smoothing: float
) -> Any:
    settings = {"beta": beta, "simpo_gamma": margin, "label_smoothing": label_smoothing}
    return real(_trainer(loss_type="simpo", alpha=0.0, **settings), chosen, rejected)[0]


def _odds_ratio(real: Any, *, chosen: Any, rejected: Any, odds_weight: float) -> Any:
    """The trainer subtracts what this method gives."""
    return -real(_trainer(beta=odds_weight), chosen, rejected)[0]


def _kto(
    real: Any,
    *,
    log_probs: Any,
    ref_log_probs: Any,
    desirable: Any,
    beta: float,
    kl: float,
    desirable_weight: float,
    undesirable_weight: float,
) -> Any:
    model, batch = _completions(log_probs.flatten(0, 1))
    batch |= {
        "label": desirable.flatten(0, 1),
        "ref_logps": ref_log_probs.flatten(0, 1),
        "ref_KL_logps": 0,
    }
    trainer = _trainer(
        loss_type="kto",
        beta=beta,
        desirable_weight=desirable_weight,
        undesirable_weight=undesirable_weight,
        calculate_KL=True,
        _compute_kl_logps=returning(torch.tensor([kl], dtype=log_probs.dtype)),
    )
    return real(trainer, model, batch, False)


def _reward(real: Any, *, chosen: Any, rejected: Any, margin: Any, center_coef: float) -> Any:
    model = returning(SimpleNamespace(logits=_stacked(chosen, rejected)[:, None]))
    trainer = _trainer(args=SimpleNamespace(center_rewards_coefficient=center_coef or None))
    return real(
        trainer, model, {"margin": margin.flatten(0, 1) if torch.is_tensor(margin) else margin}
    )


def _gkd(real: Any, logits: Any, teacher_logits: Any, mask: Any, **settings: float) -> Any:
    return real(logits, teacher_logits, torch.where(mask.bool(), 0, _IGNORED_LABEL), **settings)


def _projected(logits: Any) -> tuple[Any, Any]:
    """Hidden states and a head whose product is `logits`. One of them is an identity matrix."""
    if logits.shape[-1] <= _LARGEST_IDENTITY:
        return logits, torch.eye(logits.shape[-1], dtype=logits.dtype)
    rows = logits.flatten(end_dim=-2)
    return torch.eye(len(rows), dtype=logits.dtype), rows.T


def _chunked(real: Any, logits: Any, teacher_logits: Any, mask: Any, **settings: float) -> Any:
    (own, own_head), (taught, taught_head) = _projected(logits), _projected(teacher_logits)
    return real(own, taught, own_head, taught_head, mask, **settings)[0]


def _kl(
    route: Any,
    end: float,
    real: Any,
    *,
    logits: Any,
    teacher_logits: Any,
    mask: Any,
    temperature: float,
) -> Any:
    return route(real, logits, teacher_logits, mask, beta=end, temperature=temperature)


def _jsd(
    route: Any,
    real: Any,
    *,
    logits: Any,
    teacher_logits: Any,
    mask: Any,
    beta: float,
    temperature: float,
) -> Any:
    return route(real, logits, teacher_logits, mask, beta=beta, temperature=temperature)


def _divergences(name: str, address: str, route: Any, *manners: str, note: str = "") -> list[Entry]:
    calls = {kind: partial(_kl, route, beta) for kind, beta in _BETA_OF.items()}
    return [
        Entry(
            f"{name}/{kind}",
            "distillation_loss",
            address,
            call,
            [{"divergence": kind}, *manners],
            note=note,
        )
        for kind, call in {**calls, "jsd": partial(_jsd, route)}.items()
    ]


def _overlong(real: Any, *, lengths: Any, limit: int, buffer: int) -> Any:
    completions = [range(length) for length in lengths.flatten().tolist()]
    return torch.tensor(real(limit, buffer)(completions)).reshape(lengths.shape)


_DPO, _EXPERIMENTAL = "trl:DPOTrainer._compute_loss", "trl.experimental."

ENTRIES = (
    Entry("DPOTrainer/sigmoid", "dpo_loss", _DPO, _sigmoid),
    Entry("DPOTrainer/robust", "dpo_loss", _DPO, _robust, "robust"),
    Entry("DPOTrainer/ipo", "ipo_loss", _DPO, _ipo),
    Entry(
        "CPOTrainer/simpo",
        "simpo_loss",
        _EXPERIMENTAL + "cpo:CPOTrainer.cpo_loss",
        _simpo,
        "unreduced",
    ),
    Entry(
        "ORPOTrainer",
        "orpo_loss",
        _EXPERIMENTAL + "orpo:ORPOTrainer.odds_ratio_loss",
        _odds_ratio,
        ["odds_only", "unreduced"],
    ),
    Entry("KTOTrainer", "kto_loss", "trl:KTOTrainer._compute_loss", _kto),
    Entry("RewardTrainer", "bradley_terry_loss", "trl:RewardTrainer.compute_loss", _reward),
    *_divergences(
        "DistillationTrainer",
        "trl.trainer.distillation_trainer:_chunked_divergence_loss",
        _chunked,
        "finite_logits",
        note="its logits come of a product with an identity, which can spread a masked NaN",
    ),
    *_divergences("GKDTrainer", _EXPERIMENTAL + "gkd:GKDTrainer.generalized_jsd_loss", _gkd),
    Entry(
        "get_soft_overlong_punishment",
        "overlong_penalty",
        "trl.rewards:get_soft_overlong_punishment",
        _overlong,
    ),
)
