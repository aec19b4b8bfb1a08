import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten
from mlx_lm.tuner import trainer
from mlx_lm_lora.trainer import dpo_trainer, grpo_trainer
from tiny_models import ROWS, sevens

import rlnn_mlx as rl
import rlnn_torch
from rlnn_mlx.integrations.mlx_lm import PreferenceLoss, iterate_pairs
from rlnn_mlx.integrations.mlx_lm_lora import train_grpo

PRESET = rl.preset("mlx-lm-lora")
LIKE_HOST = {
    "policy_loss": rl.SurrogateLoss(**PRESET["policy_loss"]),
    "estimator": rl.GroupAdvantage(**PRESET["group_advantages"]),
}
PAIRS = [
    {"prompt": [3 + n % 5] * (1 + n % 3), "chosen": [10] * (1 + n % 4), "rejected": [4, 5 + n]}
    for n in range(8)
]


def flat(tree):
    return np.concatenate([np.array(x).ravel() for _, x in sorted(tree_flatten(tree))])


@pytest.fixture
def load(tiny):
    def load(noise=0.0):
        model, tokenizer = mlx_lm.load(tiny("qwen3"))
        mx.random.seed(0)
        model.apply(lambda x: x + noise * mx.random.normal(x.shape))
        return model, tokenizer

    return load


class Reports(list):
    on_train_loss_report = on_val_loss_report = list.append


class Recording(optimizers.SGD):
    def __init__(self):
        super().__init__(0.05)
        self.gradients = []

    def update(self, model, gradients):
        self.gradients.append(flat(gradients))
        super().update(model, gradients)


def lengths(completions, **_):
    return [None if len(text) == 3 else len(text) % 3 for text in completions]


@pytest.fixture
def run(load, tmp_path):
    def run(train, settings=(), optimizer=None, **parts):
        (model, tokenizer), reports = load(), Reports()
        rows = [(tokenizer.encode(x["prompt"]), [], x["prompt"], "") for x in ROWS[:8]]
        usual = {"iters": 2, "batch_size": 2, "val_batches": 1, "reward_weights": [1.0, 0.3]}
        args = grpo_trainer.GRPOTrainingArgs(
            max_completion_length=6,
            top_k=0,
            steps_per_report=1,
            adapter_file=tmp_path / "adapters.safetensors",
            **{**usual, **dict(settings)},
        )
        parts = {"ref_model": load(0.02)[0], "reward_funcs": [sevens, lengths], **parts}
        optimizer = optimizer or Recording()
        np.random.seed(0)  # noqa: NPY002
        mx.random.seed(0)
        train(
            model,
            tokenizer=tokenizer,
            optimizer=optimizer,
            train_dataset=rows,
            val_dataset=rows,
            args=args,
            training_callback=reports,
            end_answer_token=None,
            **parts,
        )
        return reports, optimizer

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({}, LIKE_HOST),
        ({"grpo_loss_type": "bnpo", "beta": 0.5}, {"policy_loss": rl.ClippedPolicyLoss()}),
        ({"beta": 0.0}, {"estimator": LIKE_HOST["estimator"]}),
    ],
)
def test_grpos_loss_gradient_and_metrics_are_the_hosts(run, settings, parts):
    kept = {name: x for name, x in settings.items() if name != "grpo_loss_type"}
    stock, ours = run(grpo_trainer.train_grpo, settings), run(train_grpo, kept, **parts)
    assert np.abs(stock[1].gradients).max() > 1e-2
    np.testing.assert_allclose(ours[1].gradients, stock[1].gradients, atol=1e-5, rtol=1e-5)
    for got, expected in zip(ours[0], stock[0], strict=True):
        for name in (x for x in expected if x.startswith(("train_", "val_loss"))):
            assert got[name] == pytest.approx(expected[name], abs=1e-5), name


@pytest.mark.slow
def test_grpo_trains_with_another_loss_and_estimator(run):
    parts = {"policy_loss": rl.SurrogateLoss(rl.Reinforce(), reduce="row_sum")}
    parts["estimator"] = rl.GroupAdvantage(baseline="leave_one_out", scale="none")
    settings = {"iters": 12, "beta": 0.0, "reward_weights": [1.0, 0.0]}
    reports, _ = run(train_grpo, settings, optimizers.Adam(3e-3), **parts)
    rewards = [x["train_sevens_mean"] for x in reports if "train_loss" in x]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 1


def test_grpo_refuses_what_cannot_work(run):
    for parts, message in [
        ({"estimator": rl.TokenGAE()}, "needs values"),
        ({"estimator": rl.ReinforcePlusPlus()}, "works on tokens"),
        ({"estimator": rl.GroupAdvantage(whiten=True)}, "works on tokens"),
        ({"policy_loss": rlnn_torch.SurrogateLoss()}, "from rlnn_mlx"),
        ({"policy_loss": rl.SurrogateLoss(kl_coef=0.3)}, "set the weight in beta"),
        ({**LIKE_HOST, "ref_model": None}, "pass a ref_model"),
        ({**LIKE_HOST, "loss_fn": print}, "replace loss_fn"),
    ]:
        with pytest.raises(rl.RlnnError, match=message):
            run(train_grpo, **parts)
    with pytest.warns(UserWarning, match="ratio is always 1"):
        run(train_grpo, {"iters": 0}, policy_loss=rl.SurrogateLoss.gspo())
    replaced = {"grpo_loss_type": "bnpo", "importance_sampling_level": "sequence"}
    for name, value in {**replaced, "epsilon": 0.2, "epsilon_high": 0.3}.items():
        with pytest.raises(rl.ArgumentValueError, match=f"{name} has no effect"):
            run(train_grpo, {name: value}, **LIKE_HOST)


def hosts_loss(model, reference, kind):
    """Of all the pairs, batched and scored by mlx-lm-lora. mlx-lm has no preference loss."""
    sides = ("chosen", "rejected")
    rows = [
        {side: x["prompt"] + x[side] for side in sides}
        | {f"{side}_prompt_length": len(x["prompt"]) for side in sides}
        for x in PAIRS
    ]
    batch = next(dpo_trainer.iterate_dpo_batches(rows, len(rows), 64))
    scores = [
        dpo_trainer.compute_score(
            dpo_trainer.get_token_scores(each, ids, mask), mask, kind if reference else "ipo"
        )
        for each in ([model, reference] if reference else [model])
        for ids, mask in zip(batch[:2], batch[2:], strict=True)
    ]
    if reference:
        return dpo_trainer.dpo_loss(*scores, *batch[2:], beta=0.5, delta=0, loss_type=kind)[0]
    chosen, rejected = scores
    if kind == "simpo":
        return -nn.log_sigmoid(2 * (chosen - rejected) - 0.5).mean()
    odds = [x - mx.log(1 - mx.exp(x)) for x in scores]
    return (-chosen - 0.1 * nn.log_sigmoid(odds[0] - odds[1])).mean()


LOSSES = {"sigmoid": rl.dpo_loss, "ipo": rl.ipo_loss, "simpo": rl.simpo_loss, "orpo": rl.orpo_loss}


@pytest.mark.parametrize("kind", LOSSES)
def test_preference_losses_and_gradients_are_the_hosts(load, kind):
    model, reference = load()[0], load(0.02)[0] if kind in ("sigmoid", "ipo") else None
    loss = PreferenceLoss(LOSSES[kind], reference=reference, **({"beta": 0.5} if reference else {}))
    batch = next(iterate_pairs(PAIRS, len(PAIRS), 64))
    model.train()
    (value, tokens), gradients = nn.value_and_grad(model, loss)(model, *batch)
    expected, theirs = nn.value_and_grad(model, hosts_loss)(model, reference, kind)
    assert tokens.item() == sum(len(x["chosen"] + x["rejected"]) for x in PAIRS)
    assert value.item() == pytest.approx(expected.item(), abs=1e-5)
    np.testing.assert_allclose(flat(gradients), flat(theirs), atol=1e-5, rtol=1e-5)
    validation = trainer.evaluate(model, PAIRS, 2, -1, loss=loss, iterate_batches=iterate_pairs)
    assert validation == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.slow
def test_mlx_lms_trainer_learns_preferences_and_leaves_the_reference(load, tmp_path):
    model, reference, reports = load()[0], load()[0], Reports()
    args = trainer.TrainingArgs(iters=6, adapter_file=tmp_path / "adapters.safetensors")
    loss = PreferenceLoss(rl.dpo_loss, reference=reference)
    parts = {"loss": loss, "iterate_batches": iterate_pairs, "training_callback": reports}
    trainer.train(model, optimizers.Adam(1e-3), PAIRS, PAIRS, args, **parts)
    first, last = (x["val_loss"] for x in reports if "val_loss" in x)
    assert (first, last < 0.4) == (pytest.approx(np.log(2), abs=1e-5), True)
    np.testing.assert_array_equal(flat(reference.parameters()), flat(load()[0].parameters()))


def test_preferences_refuse_what_cannot_work(load):
    model, batch = load()[0], next(iterate_pairs(PAIRS, 2, 64))
    usual = next(trainer.iterate_batches([([3, 4, 5], 1)], 1, 64))
    for mistake, message in [
        (lambda: PreferenceLoss(rl.kto_loss), "must be dpo_loss"),
        (lambda: PreferenceLoss(rl.dpo_loss), "needs a reference"),
        (lambda: PreferenceLoss(rl.orpo_loss, reference=model), "takes no reference"),
        (lambda: PreferenceLoss(rl.simpo_loss, beta=-1.0), "beta"),
        (lambda: PreferenceLoss(rl.simpo_loss, reduce="sum"), "sets reduce itself"),
        (lambda: PreferenceLoss(rl.dpo_loss, reference=model)(model, *batch), "second copy"),
        (lambda: PreferenceLoss(rl.simpo_loss)(model, *usual), "iterate_batches=iterate_pairs"),
        (lambda: next(iterate_pairs(PAIRS, 9, 64)), "at most the 8 pairs"),
        (lambda: next(iterate_pairs(PAIRS, 2, 3)), "row 2's prompt fills"),
        (lambda: next(iterate_pairs([{**PAIRS[0], "chosen": "yes"}], 1, 64)), "needs 'chosen'"),
    ]:
        with pytest.raises(rl.RlnnError, match=message):
            mistake()
    with pytest.warns(UserWarning, match="pairs are cut"):
        assert next(iterate_pairs(PAIRS, 2, 4))[0].shape == (2, 2, 4)
