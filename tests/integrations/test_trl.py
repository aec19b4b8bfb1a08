import json

import numpy as np
import peft
import pytest
import torch
import trl
import trl_runs
from chat_models import write_chat_model
from launching import on_two_ranks
from tiny_models import ROWS, sevens
from trl_runs import ACCUMULATING, LIKE_TRL, PRESET

import rlnn_torch as rl
from rlnn_torch.integrations.trl import GRPOTrainer

TWO_GROUPS = [row for row in ROWS[:2] for _ in range(4)]


def plain_loss(log_probs, old_log_probs, advantages, mask=None):
    return rl.Loss(rl.ppo_policy_loss(log_probs, old_log_probs, advantages, mask), {})


class RowMeans:
    reduce = "row_mean"

    def __call__(self, *arrays):
        return rl.Loss(rl.ppo_policy_loss(*arrays, reduce=self.reduce), {})


@pytest.fixture
def build(tiny, tmp_path):
    def build(kind, *arguments, **parts):
        return trl_runs.build(kind, tiny(), tmp_path, *arguments, **parts)

    return build


@pytest.fixture
def compare(tiny, tmp_path):
    return lambda *given, family="llama": trl_runs.compare(tiny(family), tmp_path, *given)


def expect_same(runs, *, linear):
    """`linear` says whether rlnn makes the loss straight from the hidden states."""
    assert np.abs(runs["stock"]["gradients"]).max() > 1e-2
    for name, expected in runs["stock"].items():
        np.testing.assert_allclose(runs["ours"][name], expected, atol=1e-5, rtol=1e-5, err_msg=name)
    assert runs["linear"] == linear


WITHOUT_METRICS = (plain_loss, RowMeans())
ROW_MEANS = {"policy_loss": rl.ClippedPolicyLoss(reduce="row_mean")}
RUNS = [
    ({}, LIKE_TRL, True),
    ({**ACCUMULATING, "top_entropy_quantile": 0.5, "beta": 0.5}, LIKE_TRL, False),
    (
        {**ACCUMULATING, "steps_per_generation": 4, "beta": 0.5, "learning_rate": 0.5},
        LIKE_TRL,
        True,
    ),
    ({**ACCUMULATING, "temperature": 0.7, "mask_truncated_completions": True}, LIKE_TRL, True),
    (
        {"mask_truncated_completions": True, "top_entropy_quantile": 0.5, "entropy_coef": 0.1},
        LIKE_TRL,
        False,
    ),
    ({"entropy_coef": 0.1}, LIKE_TRL, False),
    (
        {"num_iterations": 2, "off_policy_mask_threshold": 0.01, "learning_rate": 0.5},
        LIKE_TRL,
        False,
    ),
    ({**ACCUMULATING, "loss_type": "grpo"}, ROW_MEANS, True),
    (
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2},
        {"policy_loss": rl.SurrogateLoss(ratio="row", reduce="row_mean")},
        False,
    ),
    (ACCUMULATING, {"policy_loss": WITHOUT_METRICS[0]}, False),
    ({**ACCUMULATING, "loss_type": "grpo"}, {"policy_loss": WITHOUT_METRICS[1]}, False),
    ({"mask_truncated_completions": True}, {"estimator": LIKE_TRL["estimator"]}, False),
]


@pytest.mark.filterwarnings("ignore:TRL's (loss_type|importance_sampling_level)")
@pytest.mark.parametrize(
    ("settings", "parts", "linear"),
    [*RUNS[:3], *(pytest.param(*x, marks=pytest.mark.slow) for x in RUNS[3:])],
)
def test_the_loss_gradient_and_metrics_are_stock_trls(compare, settings, parts, linear):
    runs = compare(settings, parts)
    if parts.get("policy_loss") in WITHOUT_METRICS:
        del runs["stock"]["clip_ratio/region_mean"]
    expect_same(runs, linear=linear)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "linear"),
    [
        ("qwen3", {"gradient_checkpointing": True}, True),
        ("gemma2", {"temperature": 0.7}, True),
        ("granite", {}, False),
        ("mixtral", {"router_aux_loss_coef": 0.1}, False),
    ],
)
def test_tied_capped_scaled_and_routed_models_get_trls_numbers(compare, family, settings, linear):
    expect_same(compare(settings, LIKE_TRL, family=family), linear=linear)


@pytest.mark.slow
def test_lora_gets_trls_numbers(tiny, tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    runs = trl_runs.compare(tiny(), tmp_path, {"beta": 0.5}, LIKE_TRL, peft_config=lora)
    expect_same(runs, linear=True)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "linear"), [({}, True), ({"beta": 0.5}, False)])
def test_bfloat16_log_probs_are_compared_only_with_those_of_the_same_head(build, settings, linear):
    trainer = build(GRPOTrainer, {**settings, "bf16": True}, **LIKE_TRL)
    trainer.train()
    batch = trainer._generate_and_score_completions(TWO_GROUPS)
    assert trainer._skips_trls_head(batch) == linear
    got, expected = (
        torch.autograd.grad(
            kind._compute_loss(trainer, trainer.model, batch), trainer.model.lm_head.weight
        )[0]
        for kind in (GRPOTrainer, trl.GRPOTrainer)
    )
    # TRL rounds each logit and each slope to the 8 bits of a bfloat16.
    assert (got - expected).norm() < 2**-6 * expected.norm()


@pytest.mark.slow
def test_evaluation_gets_trls_loss(build):
    def loss(kind, **parts):
        settings = {**ACCUMULATING, "beta": 0.5, "max_steps": 1, "learning_rate": 0.5}
        trainer = build(kind, settings, **parts)
        trainer.train()
        return trainer.evaluate(trainer.train_dataset.take(4))["eval_loss"]

    expected = loss(trl.GRPOTrainer)
    assert abs(expected) > 1e-2
    assert loss(GRPOTrainer, **LIKE_TRL) == pytest.approx(expected, abs=1e-5)


def test_a_subclass_that_scores_tokens_itself_is_asked(build):
    class Scoring(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *_, **__):
            raise LookupError

    with pytest.raises(LookupError):
        build(Scoring, **LIKE_TRL).train()


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def calling_tools(kind):
    """A random model calls no tool, so every other reply to a prompt is replaced by a call."""

    class Calling(kind):
        def _generate_single_turn(self, prompts, *arguments, **options):
            ids, *rest = super()._generate_single_turn(prompts, *arguments, **options)
            text = self.processing_class
            for row in range(0, len(ids), 2):
                if "</tool_response>" not in text.decode(prompts[row]):
                    call = json.dumps({"name": "add", "arguments": {"a": 10**row, "b": 2}})
                    reply = f"<tool_call>\n{call}\n</tool_call><|im_end|>"
                    ids[row] = text.encode(reply, add_special_tokens=False)
            return ids, *rest

    return Calling


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "linear"), [({"beta": 0.5}, True), ({"entropy_coef": 0.1}, False)]
)
def test_a_tools_replies_are_masked_as_in_trl(tmp_path, settings, linear):
    template = trl.chat_template_utils.qwen2_5_chat_template
    model = str(write_chat_model(tmp_path / "chat", template, ending="<|im_end|>"))
    shared = {
        "tools": [add],
        "rows": [{"prompt": [{"role": "user", "content": x["prompt"]}]} for x in ROWS],
        "reward": lambda completion_ids, **_: [sum(ids) % 7 for ids in completion_ids],
    }
    settings = {**settings, **ACCUMULATING, "max_steps": 1, "max_completion_length": 160}
    settings["generation_kwargs"] = {"max_new_tokens": 4}
    kinds = calling_tools(trl.GRPOTrainer), calling_tools(GRPOTrainer)
    runs = trl_runs.compare(model, tmp_path, settings, LIKE_TRL, kinds, **shared)
    assert runs["stock"]["tools/call_frequency"] == [0.5]
    expect_same(runs, linear=linear)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_a_discount_passes_over_what_an_environment_wrote(build):
    def rollout(prompts, _):
        row = {"prompt_ids": [3], "completion_ids": [4, 5, 6, 7, 8], "env_mask": [1, 0, 0, 1, 0]}
        return {"logprobs": None, **{name: [x] * len(prompts) for name, x in row.items()}}

    def returns(trajectory):
        return rl.TokenGAE(gamma=0.5, lam=1.0, whiten=False)(
            trajectory._replace(values=0 * trajectory.rewards)
        )

    parts = {"estimator": returns, "rollout_func": rollout}
    trainer = build(GRPOTrainer, reward=lambda completions, **_: [2.0] * len(completions), **parts)
    advantages = trainer._generate_and_score_completions(TWO_GROUPS)["advantages"]
    assert advantages.tolist() == [[1, 0, 0, 2, 0]] * 8


@pytest.mark.slow
def test_two_processes_get_trls_numbers_though_a_group_spans_them(tiny, tmp_path):
    on_two_ranks("torch", trl_runs.__file__, tiny(), cwd=tmp_path)
    ranks = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in (0, 1)]
    for first, second, linear in zip(*ranks, (True, True, False), strict=True):
        expect_same(first, linear=linear)
        expect_same(second, linear=linear)
        np.testing.assert_array_equal(first["ours"]["gradients"], second["ours"]["gradients"])
        assert first["ours"]["losses"] != second["ours"]["losses"]


@pytest.mark.parametrize(("mode", "linear"), [("token_truncate", True), ("sequence_mask", False)])
def test_a_samplers_log_probs_are_corrected_for_as_trl_does(build, mode, linear):
    trainer = build(GRPOTrainer, **LIKE_TRL)
    batch = trainer._generate_and_score_completions(TWO_GROUPS)
    own = trainer._scored(trainer.model, batch)[0].detach()
    batch["sampling_per_token_logps"] = own + torch.randn_like(own)
    batch["sampling_per_token_logps"][0, 0] = torch.nan
    trainer.use_vllm, trainer.vllm_importance_sampling_mode = True, mode
    trainer.current_gradient_accumulation_steps = 1
    losses = [
        x._compute_loss(trainer, trainer.model, batch) for x in (GRPOTrainer, trl.GRPOTrainer)
    ]
    got, expected = ((x, *torch.autograd.grad(x, trainer.model.lm_head.weight)) for x in losses)
    torch.testing.assert_close(got, expected, atol=1e-6, rtol=0)
    assert (abs(expected[0]) > 1e-3, trainer._skips_trls_head(batch)) == (True, linear)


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
    monkeypatch.setattr(trl, "__version__", "1.22.0")
    with pytest.raises(rl.BackendError, match=r"tested with TRL 1\.20 and 1\.21, not 1\.22\.0"):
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
