import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from tiny_models import ROWS, sevens

import rlnn_torch as rl
from rlnn_torch.integrations.trl import GRPOTrainer

PRESET = rl.preset("trl")
LIKE_TRL = {
    "policy_loss": rl.SurrogateLoss(**PRESET["policy_loss"]),
    "estimator": rl.GroupAdvantage(**PRESET["group_advantages"]),
}
ACCUMULATING = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}


def sometimes_unscored(completions, **_):
    return [
        None if len(text) == 3 else x
        for text, x in zip(completions, sevens(completions), strict=True)
    ]


def plain_loss(log_probs, old_log_probs, advantages, mask=None):
    return rl.Loss(rl.ppo_policy_loss(log_probs, old_log_probs, advantages, mask), {})


class RowMeans:
    reduce = "row_mean"

    def __call__(self, *arrays):
        return rl.Loss(rl.ppo_policy_loss(*arrays, reduce=self.reduce), {})


@pytest.fixture
def build(tiny, tmp_path):
    def build(kind, settings=(), reward=sometimes_unscored, **parts):
        usual = {"per_device_train_batch_size": 8, "max_steps": 2, "learning_rate": 0.05}
        config = trl.GRPOConfig(
            tmp_path,
            model_init_kwargs={"dtype": "float32"},
            num_generations=4,
            max_completion_length=6,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            logging_steps=1,
            **{**usual, "optim": "sgd", **dict(settings)},
        )
        rows = datasets.Dataset.from_list(ROWS)
        return kind(tiny(), reward_funcs=reward, args=config, train_dataset=rows, **parts)

    return build


def trained(trainer):
    """Each step's loss and gradient."""
    gradients, losses, compute = [], [], trainer._compute_loss

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(torch.cat([p.grad.ravel() for p in model.parameters()]))

    def watched(*arguments):
        losses.append((loss := compute(*arguments)).item())
        return loss

    trainer._compute_loss = watched
    trainer.add_callback(Watch)
    trainer.train()
    return np.array(losses), torch.stack(gradients).numpy()


RUNS = [
    ({}, LIKE_TRL),
    (ACCUMULATING, LIKE_TRL),
    ({**ACCUMULATING, "steps_per_generation": 4, "beta": 0.5, "learning_rate": 0.5}, LIKE_TRL),
    (
        {"mask_truncated_completions": True, "top_entropy_quantile": 0.5, "entropy_coef": 0.1},
        LIKE_TRL,
    ),
    ({"num_iterations": 2, "off_policy_mask_threshold": 0.01, "learning_rate": 0.5}, LIKE_TRL),
    (
        {**ACCUMULATING, "loss_type": "grpo"},
        {"policy_loss": rl.ClippedPolicyLoss(reduce="row_mean")},
    ),
    (ACCUMULATING, {"policy_loss": plain_loss}),
    ({**ACCUMULATING, "loss_type": "grpo"}, {"policy_loss": RowMeans()}),
    ({"mask_truncated_completions": True}, {"estimator": LIKE_TRL["estimator"]}),
]


@pytest.mark.filterwarnings("ignore:TRL's loss_type")
@pytest.mark.parametrize(
    ("settings", "parts"),
    [*RUNS[:3], *(pytest.param(*x, marks=pytest.mark.slow) for x in RUNS[3:])],
)
def test_the_loss_and_gradient_are_stock_trls(build, settings, parts):
    settings = {**settings, "max_grad_norm": 1e6}
    stock = trained(build(trl.GRPOTrainer, settings))
    assert np.abs(stock[1]).max() > 1e-2
    for got, expected in zip(trained(build(GRPOTrainer, settings, **parts)), stock, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_a_samplers_log_probs_are_corrected_for_as_trl_does(build, mode):
    trainer = build(GRPOTrainer, **LIKE_TRL)
    batch = trainer._generate_and_score_completions([row for row in ROWS[:2] for _ in range(4)])
    own = trainer._scored(trainer.model, batch)[0].detach()
    batch["sampling_per_token_logps"] = own + torch.randn_like(own)
    batch["sampling_per_token_logps"][0, 0] = torch.nan
    trainer.use_vllm, trainer.vllm_importance_sampling_mode = True, mode
    trainer.current_gradient_accumulation_steps = 1
    expected = trl.GRPOTrainer._compute_loss(trainer, trainer.model, batch).item()
    assert trainer._compute_loss(trainer.model, batch).item() == pytest.approx(expected, abs=1e-6)
    assert abs(expected) > 1e-3


def test_it_trains_with_another_loss_and_estimator(build):
    settings = {"max_steps": 15, "optim": "adamw_torch", "learning_rate": 1e-2, **ACCUMULATING}
    parts = {"policy_loss": rl.SurrogateLoss.gspo(), "estimator": rl.ReinforcePlusPlus()}
    trainer = build(GRPOTrainer, settings, sevens, **parts)
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 2


def test_what_cannot_work_is_refused(build, monkeypatch):
    with pytest.raises(rl.ArgumentValueError, match="needs values, which TRL's"):
        GRPOTrainer("no-such-model", estimator=rl.TokenGAE())
    with pytest.raises(rl.ArgumentValueError, match="set the weight in beta"):
        build(GRPOTrainer, policy_loss=rl.SurrogateLoss(kl_coef=0.1))
    with pytest.raises(rl.ArgumentTypeError, match="top_entropy_quantile weights each token"):
        build(GRPOTrainer, {"top_entropy_quantile": 0.5}, policy_loss=plain_loss)
    for slip in ({"policy_loss": rl.ppo_policy_loss}, {"estimator": rl.group_advantages}):
        with pytest.raises(rl.ArgumentTypeError, match="must be an instance"):
            build(GRPOTrainer, **slip)
    with pytest.warns(UserWarning, match="epsilon has no effect"):
        build(GRPOTrainer, {"epsilon": 0.3}, **LIKE_TRL)
    with pytest.warns(UserWarning, match="'k3' replaces TRL's 'k3_ratio'"):
        build(GRPOTrainer, {"beta": 0.1}, policy_loss=rl.SurrogateLoss())
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    with pytest.raises(rl.BackendError, match=r"tested with TRL 1\.20 and not 1\.21\.0"):
        GRPOTrainer("no-such-model")


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_the_preset_has_trls_defaults_for_preferences_and_distillation():
    from trl.experimental.cpo import CPOConfig

    def defaults(config, *names):
        return {name: getattr(config, name) for name in names}

    assert PRESET["dpo_loss"] == defaults(trl.DPOConfig, "beta", "label_smoothing")
    assert PRESET["ipo_loss"] == defaults(trl.DPOConfig, "beta")
    assert PRESET["simpo_loss"] == {"beta": CPOConfig.beta, "margin": CPOConfig.simpo_gamma}
    weights = "desirable_weight", "undesirable_weight"
    assert PRESET["kto_loss"] == defaults(trl.KTOConfig, "beta", *weights)
    assert PRESET["distillation_loss"] == {
        "divergence": {0: "forward_kl", 1: "reverse_kl"}[trl.DistillationConfig.beta],
        "temperature": trl.DistillationConfig.temperature,
    }
