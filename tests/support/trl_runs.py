"""Short GRPO runs in TRL. As a script, it is one of two processes that compare two trainers."""

import os
import sys
from unittest.mock import patch

import datasets
import torch
import transformers
import trl
from tiny_models import ROWS, sevens

import rlnn_torch as rl
from rlnn_torch.integrations import _trl_head
from rlnn_torch.integrations.trl import GRPOTrainer

PRESET = rl.preset("trl")
LIKE_TRL = {
    "policy_loss": rl.SurrogateLoss(**PRESET["policy_loss"]),
    "estimator": rl.GroupAdvantage(**PRESET["group_advantages"]),
}
ACCUMULATING = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
_METRICS = ("entropy", "kl", "aux_loss", "clip_ratio/region_mean", "tools/call_frequency")
# Each process has six rows, so the second group of four spans the two.
_SPANNING = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}
ON_RANKS = [
    ({**_SPANNING, "beta": 0.5}, LIKE_TRL),
    (
        {**_SPANNING, "loss_type": "grpo", "ddp_find_unused_parameters": False},
        {**LIKE_TRL, "policy_loss": rl.ClippedPolicyLoss(reduce="row_mean")},
    ),
    ({**_SPANNING, "top_entropy_quantile": 0.5, "entropy_coef": 0.1}, LIKE_TRL),
]


def sometimes_unscored(completions, **_):
    return [
        None if len(text) == 3 else x
        for text, x in zip(completions, sevens(completions), strict=True)
    ]


def build(kind, model, folder, settings=(), reward=sometimes_unscored, rows=ROWS, **parts):
    usual = {"per_device_train_batch_size": 8, "max_steps": 2, "learning_rate": 0.05}
    usual |= {"max_completion_length": 6, "bf16": False, "gradient_checkpointing": False}
    config = trl.GRPOConfig(
        folder,
        model_init_kwargs={"dtype": "float32"},
        num_generations=4,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        **{**usual, "optim": "sgd", **dict(settings)},
    )
    torch.manual_seed(0)  # For LoRA's weights.
    data = datasets.Dataset.from_list(rows)
    return kind(model, reward_funcs=reward, args=config, train_dataset=data, **parts)


def trained(trainer):
    """Each micro-batch's loss, and each step's gradient and metrics."""
    gradients, losses, compute = [], [], trainer._compute_loss

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            learning = [p for p in model.parameters() if p.requires_grad]
            gradients.append(torch.cat([p.grad.ravel() for p in learning]))

    def watched(*arguments):
        losses.append((loss := compute(*arguments)).item())
        return loss

    trainer._compute_loss = watched
    trainer.add_callback(Watch)
    trainer.train()
    steps = [line for line in trainer.state.log_history if "reward" in line]
    logged = {name: [line[name] for line in steps] for name in _METRICS if name in steps[0]}
    return {"losses": losses, "gradients": torch.stack(gradients).numpy(), **logged}


def compare(model, folder, settings, parts, kinds=(trl.GRPOTrainer, GRPOTrainer), **shared):
    settings = {**settings, "max_grad_norm": 1e6}
    stock = trained(build(kinds[0], model, folder, settings, **shared))
    with patch.object(_trl_head, "loss", wraps=_trl_head.loss) as linear:
        ours = trained(build(kinds[1], model, folder, settings, **shared, **parts))
    return {"stock": stock, "ours": ours, "linear": linear.called}


if __name__ == "__main__":
    runs = [compare(sys.argv[1], "out", {**x, "ddp_backend": "gloo"}, y) for x, y in ON_RANKS]
    torch.save(runs, f"{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
