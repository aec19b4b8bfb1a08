"""The adapter against tunix itself. `make test-tunix` runs this, in tunix's own environment."""

import copy
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tunix
from flax import nnx
from tunix.rl import function_registry as registry
from tunix.rl.grpo.dapo_learner import DAPOConfig
from tunix.rl.ppo.ppo_learner import TrainExample
from tunix.tests import test_common as toys

import rlnn_jax as rl
from rlnn_jax.integrations.tunix import (
    register_estimator,
    register_policy_loss,
    register_value_loss,
)

PRESET, PAD, END, WORDS = rl.preset("tunix"), 0, 2, 22
MASK = np.arange(6) < np.array([6, 3, 1, 0, 5, 6, 2, 4])[:, None]

register_estimator("like_grpo", rl.GroupAdvantage(**PRESET["group_advantages"]))
register_estimator("like_rloo", rl.GroupAdvantage(baseline="leave_one_out", scale="none"))
register_estimator("like_drgrpo", rl.GroupAdvantage(scale="none"))
register_estimator("like_gae", rl.TokenGAE(**PRESET["masked_gae"]))
register_estimator("myopic", rl.TokenGAE(gamma=0.5))
register_policy_loss("like_grpo", rl.SurrogateLoss(**PRESET["policy_loss"]))
register_policy_loss("like_ppo", rl.ClippedPolicyLoss())
register_policy_loss("like_dapo", rl.ClippedPolicyLoss(clip_eps_high=0.28))
register_policy_loss("like_gspo", rl.SurrogateLoss(**PRESET["policy_loss"], ratio="row_token"))
register_policy_loss("rows", rl.ClippedPolicyLoss(reduce="row_mean"))
register_policy_loss("cispo", rl.SurrogateLoss(rl.CISPO()))
register_value_loss("like_ppo", rl.ClippedValueLoss(**PRESET["clipped_value_loss"]))
register_value_loss("huber", rl.HuberValueLoss())


def actor():
    return toys.ToyTransformer(toys.ModelConfig(num_layers=1, vocab_size=WORDS), rngs=nnx.Rngs(0))


class Critic(nnx.Module):
    def __init__(self):
        self.values = nnx.Embed(WORDS, 1, rngs=nnx.Rngs(1))

    def __call__(self, tokens, *_, **__):
        return self.values(tokens)


def normal(seed, shape=MASK.shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def example(**changes):
    ids = np.random.default_rng(0).integers(3, WORDS, (8, 9))
    fields = {
        "prompt_ids": jnp.asarray(ids[:, :3]),
        "prompt_mask": jnp.ones((8, 3), bool),
        "completion_ids": jnp.asarray(ids[:, 3:] * MASK),
        "completion_mask": jnp.asarray(MASK),
        "advantages": normal(1, 8),
        "ref_per_token_logps": normal(2) / 2 - 3,
        "old_per_token_logps": normal(3) / 2 - 3,
        "returns": normal(4),
        "old_values": normal(5),
    }
    return TrainExample(**{**fields, **changes})


def expect_same(find, ours, theirs, model, batch, config, metrics, their_config=None):
    def outcome(name, config):
        loss = nnx.value_and_grad(lambda x: find(name)(x, batch, config, PAD, END), has_aux=True)
        (value, aux), gradients = nnx.jit(loss)(model)
        return [value, *(aux[x] for x in metrics), *jax.tree.leaves(gradients)]

    both = outcome(ours, config), outcome(theirs, their_config or config)
    assert max(np.abs(x).max() for x in both[1][1 + len(metrics) :]) > 1e-3
    for got, expected in zip(*both, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["grpo", "rloo", "drgrpo"])
def test_group_advantages_are_tunixs(name):
    given = {"rewards": np.random.default_rng(0).normal(size=12), "num_generations": 4}
    ours, theirs = (registry.get_advantage_estimator(x)(**given) for x in (f"like_{name}", name))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)


def test_gae_is_tunixs_at_the_tokens_that_count():
    given = {"rewards": normal(0), "values": normal(1), "completion_mask": jnp.asarray(MASK)}
    given |= {"gamma": 1.0, "gae_lambda": 0.95}
    ours, theirs = (registry.get_advantage_estimator(x)(**given) for x in ("like_gae", "gae"))
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got[MASK], expected[MASK], atol=1e-5, rtol=0)
    for name in ("gamma", "gae_lambda"):
        with pytest.raises(rl.ArgumentValueError, match=f"tunix's {name} has no effect"):
            registry.get_advantage_estimator("like_gae")(**{**given, name: 0.5})
    agreeing = {**given, "gamma": 0.5}
    ours, theirs = (registry.get_advantage_estimator(x)(**agreeing) for x in ("myopic", "gae"))
    np.testing.assert_allclose(ours[1][MASK], theirs[1][MASK], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "config", "changes"),
    [
        ("like_grpo", tunix.GRPOConfig(), {}),
        ("like_grpo", tunix.GRPOConfig(kl_clamp_value=0.3), {"old_per_token_logps": None}),
        ("like_gspo", tunix.GRPOConfig(), {}),
        ("like_dapo", DAPOConfig(), {"ref_per_token_logps": None}),
        (
            "rows",
            tunix.GRPOConfig(beta=0.5, kl_loss_mode="low_var_kl"),
            {"sampler_is_weights": jnp.abs(normal(6)), "advantages": normal(7)},
        ),
    ],
)
def test_grpos_loss_and_gradient_are_tunixs(name, config, changes):
    config.temperature = 0.7
    theirs = copy.copy(config)
    theirs.loss_algo = "gspo-token" if name == "like_gspo" else "grpo"
    given = (actor(), example(**changes), config, ["kl", "pg_clipfrac"], theirs)
    expect_same(registry.get_policy_loss_fn, name, "grpo", *given)


def test_ppos_losses_and_gradients_are_tunixs():
    batch, config = example(advantages=normal(7)), tunix.PPOConfig(entropy_coef=0.1)
    given = (actor(), batch, config, ["pg_clipfrac", "loss/entropy"])
    expect_same(registry.get_policy_loss_fn, "like_ppo", "ppo", *given)
    given = (Critic(), batch, 0.2, ["vpred_mean", "vf_clipfrac"])
    expect_same(registry.get_value_loss_fn, "like_ppo", "ppo", *given)


def trained(learner, config, steps, optimizer, **models):
    """The weights after a run, and each step's mean reward."""
    mesh, rewards = jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2), []

    def greetings(completions, **_):
        scores = [float(text.lower().count("hello")) for text in completions]
        rewards.append(np.mean(scores))
        return scores

    training = tunix.RLTrainingConfig(
        actor_optimizer=optimizer,
        critic_optimizer=optimizer if models else None,
        eval_every_n_steps=100,
        max_steps=steps,
    )
    rollout = tunix.RolloutConfig(max_tokens_to_generate=6, max_prompt_length=4, kv_cache_size=16)
    settings = {"training_config": training, "rollout_config": rollout}
    cluster = tunix.RLCluster(
        actor=actor(),
        reference=actor(),
        tokenizer=toys.MockVocab(),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh=dict.fromkeys(tunix.Role, mesh), **settings
        ),
        **models,
    )
    prompts = ["input string", "My name", "is Tunix", "distributed training"]
    with mesh:
        learner(cluster, config, greetings).train([{"prompts": np.array(prompts)}] * steps)
    return weights_of(cluster.actor_trainer.model), rewards


def weights_of(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(model, nnx.Param))])


def test_a_grpo_run_ends_with_tunixs_weights():
    ours = {"advantage_estimator": "like_grpo", "policy_loss_fn": "like_grpo"}
    got, expected = (
        trained(tunix.GRPOLearner, tunix.GRPOConfig(num_generations=4, **x), 2, optax.sgd(0.5))[0]
        for x in (ours, {})
    )
    assert np.abs(expected - weights_of(actor())).max() > 1e-2
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)


def test_a_ppo_run_ends_with_tunixs_weights():
    ours = {"advantage_estimator": "like_gae", "policy_loss_fn": "like_ppo"}
    got, expected = (
        trained(tunix.PPOLearner, tunix.PPOConfig(**x), 2, optax.sgd(0.1), critic=Critic())[0]
        for x in ({**ours, "value_loss_fn": "like_ppo"}, {})
    )
    assert np.abs(expected - weights_of(actor())).max() > 1e-2
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)


def test_grpo_trains_with_another_loss_and_estimator():
    parts = {"advantage_estimator": "like_rloo", "policy_loss_fn": "cispo"}
    config = tunix.GRPOConfig(num_generations=8, beta=0.0, **parts)
    _, rewards = trained(tunix.GRPOLearner, config, 8, optax.adam(0.02))
    assert rewards[-1] > rewards[0] + 1


def test_ppo_trains_with_other_losses():
    parts = {"advantage_estimator": "like_gae", "policy_loss_fn": "cispo", "value_loss_fn": "huber"}
    config = tunix.PPOConfig(**parts)
    _, rewards = trained(tunix.PPOLearner, config, 8, optax.adam(0.02), critic=Critic())
    assert rewards[-1] > rewards[0] + 1


def test_the_manuals_example_runs():
    page = Path(__file__).parents[2].joinpath("docs/embedding.md").read_text()
    exec(re.search(r"## tunix\n.*?```py\n(.*?)```", page, re.DOTALL)[1], names := {})
    weights, _ = trained(tunix.GRPOLearner, names["config"], 1, optax.sgd(0.5))
    assert np.abs(weights - weights_of(actor())).max() > 1e-3


def test_what_cannot_work_is_refused():
    def loss(name, config, **changes):
        if not isinstance(config, tunix.PPOConfig):
            config.temperature = 1.0
        return registry.get_policy_loss_fn(name)(actor(), example(**changes), config, PAD, END)

    values = registry.get_value_loss_fn("like_ppo")
    by_group = {"rewards": np.ones(4), "num_generations": 2}
    by_token = dict.fromkeys(["rewards", "values", "completion_mask", "gamma", "gae_lambda"], 1.0)
    for mistake, message in [
        (lambda: register_estimator("grpo", rl.GroupAdvantage()), "already has 'grpo'"),
        (lambda: register_estimator("x", rl.GAE()), "needs next_values"),
        (lambda: register_estimator("x", rl.GroupAdvantage(whiten=True)), "works on tokens"),
        (lambda: register_policy_loss("x", rl.ppo_policy_loss), "must be an instance"),
        (lambda: register_value_loss("x", rl.HuberValueLoss), "must be an instance"),
        (lambda: registry.get_advantage_estimator("like_gae")(**by_group), "needs values"),
        (lambda: registry.get_advantage_estimator("like_grpo")(**by_token), "needs group_ids"),
        (lambda: loss("like_grpo", tunix.GRPOConfig(beta=0.5)), "set the weight in beta"),
        (lambda: loss("like_grpo", tunix.PPOConfig()), "puts in the rewards"),
        (lambda: loss("like_ppo", tunix.PPOConfig(epsilon_c=3.0)), "use dual_clip"),
        (lambda: loss("like_gspo", tunix.GRPOConfig(), segment_ids=MASK), "packing off"),
        (lambda: loss("like_ppo", tunix.AgenticGRPOConfig()), "not the learner of"),
        (lambda: loss("like_grpo", tunix.GRPOConfig(epsilon=0.3)), "epsilon has no effect"),
        (lambda: loss("like_grpo", tunix.GRPOConfig(loss_algo="gspo-token")), "loss_algo has no"),
        (lambda: loss("like_grpo", tunix.GRPOConfig(loss_agg_mode="token-mean")), "mode has no"),
        (lambda: loss("like_grpo", tunix.GRPOConfig(kl_loss_mode="mse_kl")), "kl_loss_mode has"),
        (lambda: loss("like_dapo", DAPOConfig(epsilon_high=0.3)), "epsilon_high has no effect"),
        (lambda: loss("like_ppo", tunix.PPOConfig(epsilon_low=0.1)), "epsilon_low has no effect"),
        (lambda: values(Critic(), example(), 0.5, PAD, END), "clip_range_value has no effect"),
    ]:
        with pytest.raises(rl.RlnnError, match=message):
            mistake()
    with pytest.warns(UserWarning, match="'k3' replaces tunix's 'k1'"):
        loss("cispo", tunix.GRPOConfig())
