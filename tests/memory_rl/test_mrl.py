"""The trainer is written once, so most of it is tested on Torch, and then held equal elsewhere."""

from dataclasses import replace

import numpy as np
import pytest
from small_memory import recall, rows

import rlnn_torch
from rlnn_core import ConfigError, ModelError, MRLStage, RewardMode
from rlnn_core.memory_rl import decoders
from rlnn_core.memory_rl.collection import scoring
from rlnn_core.memory_rl.curriculum import Curriculum
from rlnn_core.memory_rl.freezing import Phase, actor_rates, phase_at
from rlnn_core.memory_rl.protocols import ACTOR_PARTS
from rlnn_core.memory_rl.update import estimate

STILL = {"lr": 0.0, "critic_lr": 0.0}
ENCODING = {"encoder", "encoder_cross_attention", "memory_attention"}


def make(settings=None, stage=None, **options):
    return recall(rlnn_torch, settings, stage, **options)


def hearing(settings=None, stage=None):
    events = []
    return make(settings, stage, listeners=[lambda _, *event: events.append(event)]), events


def episodes_of(agent, epoch=0):
    collector = agent._collector(agent._curriculum.stages[0])
    return collector.episodes(np.random.default_rng(0), epoch)


def moved(agent):
    """How far one epoch moves each part that it moves."""
    before, _, after = agent.weights(), agent.step(), agent.weights()
    distances = {}
    for name, old in before.items():
        part = name.partition(".")[0]
        distances[part] = max(distances.get(part, 0), np.abs(after[name] - old).max())
    return {part: x for part, x in distances.items() if x > 0}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5, "top_k": 6, "top_p": 0.9, "max_new_tokens": 5},
        {"memory_init": "standard", "use_memory_warmup": True, "gradient_writes": 2},
        {"model.norm_type": "positional", "memory_aware_critic": True},
        {"model.norm_type": "adaptive", "model.num_layers": 2, "max_seq_len": 6},
    ],
)
def test_an_unchanged_policy_has_ratio_one(settings):
    stage = {"steps": 3, "random_resets": True, "random_resets_ratio": 0.0}
    # A clip of a millionth counts every token whose ratio is not 1.
    agent = make({**settings, **STILL, "clip_eps": 5e-6, "update_epochs": 2}, stage)
    head = agent.model.parts["decoder"].head
    head.data *= 10
    for _ in range(2):
        record = agent.step()
        assert (record["clip_fraction"], record["approx_kl"] < 1e-10) == (0, True)


def test_every_backend_takes_the_same_epoch_and_goes_on_from_another(rl, tmp_path):
    settings = {"memory_aware_critic": True, "use_moe_aux_loss": True, "separate_memory_lr": True}
    settings |= {"model.num_experts": 2, "model.norm_type": "positional"}
    leader = make(settings, {"unfreeze_epoch": 2})
    leader.step()
    leader.save(tmp_path)
    follower = recall(rl, settings, {"unfreeze_epoch": 2})
    follower.load(tmp_path)
    exact = rl is rlnn_torch
    ours, theirs = follower.step(), leader.step()
    assert ours.pop("phase") == theirs.pop("phase") == "joint"
    assert ours == pytest.approx(theirs, rel=0 if exact else 1e-3, abs=0 if exact else 1e-5)
    for name, x in leader.weights().items():
        np.testing.assert_allclose(follower.weights()[name], x, atol=0 if exact else 2e-5, rtol=0)


@pytest.mark.parametrize("model", [{}, {"num_layers": 2, "num_experts": 2}])
def test_the_kv_cache_samples_what_decoding_each_longer_text_does(model, monkeypatch):
    settings = {"model": model, "max_new_tokens": 6}
    cached = episodes_of(make(settings))
    monkeypatch.setattr(decoders, "CachedMemoryModel", type("Never", (), {}))
    plain = episodes_of(make(settings))
    pairs = [
        x for a, b in zip(cached, plain, strict=True) for x in zip(a.steps, b.steps, strict=True)
    ]
    assert max(ours.answers.own.mask.sum(axis=1).max() for ours, _ in pairs) > 3
    for ours, theirs in pairs:
        np.testing.assert_array_equal(ours.answers.own.ids, theirs.answers.own.ids)
        np.testing.assert_allclose(ours.log_probs, theirs.log_probs, atol=1e-5)


def test_a_subclass_that_decodes_in_its_own_way_is_sampled_in_that_way():
    usual = make()

    class Negated(type(usual.model)):
        def decode(self, *arguments):
            hidden, auxiliary = super().decode(*arguments)
            return -hidden, auxiliary

    model = make().model
    model.__class__ = Negated
    agent = make(model=model)
    assert agent.evaluate().reward != usual.evaluate().reward
    assert abs(make({}, STILL, model=model).step()["approx_kl"]) < 1e-9


def test_returns_stop_at_each_episodes_end_and_keep_the_last():
    rewards, values = np.arange(1.0, 7).reshape(3, 2), np.arange(1.0, 7).reshape(3, 2) / 10
    returns = estimate(rewards, values, 0.99, 0.95).returns
    np.testing.assert_allclose(returns.ravel(), [2.8909, 2, 6.7818, 4, 10.6727, 6], atol=1e-4)


def test_a_single_episode_is_trained_on_to_its_last_step():
    agent, events = hearing({"batch_size": 8})
    assert set(moved(agent)) == set(ACTOR_PARTS)
    trained = [(x["episode"], x["step"]) for event, x in events if event == "batch_updated"]
    assert trained == [(0, 1), (0, 2)]


def test_advantages_are_standardised_over_the_epoch():
    agent = make()
    advantages, _ = agent._updater.targets(episodes_of(agent))
    assert advantages.shape == (2, 4, 2)
    assert (advantages.mean(), advantages.std(ddof=1)) == pytest.approx((0, 1), abs=1e-5)


def test_ids_stay_integers_and_only_the_previous_pair_is_written():
    agent = make({"memory_aware_critic": True})
    episode = episodes_of(agent)[0]
    first, second = episode.steps
    assert {x.dtype.kind for x in (second.written.ids, second.answers.own.ids)} == {"i"}
    assert (second.memory == agent._actor.write(first.memory, second.written)).all()
    seen, unseen = (agent._updater._value(x, second.state) for x in (second.memory, first.memory))
    assert (seen != unseen).all()


def test_the_critic_reaches_returns_above_any_clamp():
    agent = make({"reward.rewards_scale": 40.0, "critic_lr": 0.1, "lr": 0.0, "update_epochs": 20})
    agent.step()
    step = episodes_of(agent)[0].steps[0]
    assert agent._updater._value(step.memory, step.state).max() > 12


def test_evaluation_honours_steps_always_resets_and_moves_no_statistic():
    stage = {"random_resets": True, "random_resets_ratio": 0.0}
    agent, events = hearing({"model.norm_type": "positional", "batch_size": 2}, stage)
    before, plain = agent.weights(), make({"model.norm_type": "positional", "batch_size": 2})
    assert agent.evaluate() == plain.evaluate()
    assert all((x == before[name]).all() for name, x in agent.weights().items())
    agent.step()
    assert [x["step"] for e, x in events if e == "reward" and not x["training"]] == [1, 2, 1, 2]
    assert (agent.weights()["memory_attention.layer0_norm_ema_rms"] != 1).all()


def test_random_resets_carry_the_memory_over_from_their_epoch():
    agent = make(None, {"random_resets": True, "random_resets_from": 1, "random_resets_ratio": 0})
    assert [x.was_reset for x in episodes_of(agent, 0)] == [True, True]
    first, second = episodes_of(agent, 1)
    assert not second.was_reset
    assert second.start is first.steps[-1].memory


def test_warm_up_writes_the_first_turn_twice_but_only_after_a_reset():
    stage = {"random_resets": True, "random_resets_ratio": 0}
    agent = make({"use_memory_warmup": True}, stage)
    for (start, was_reset, (step, _)), writes in zip(episodes_of(agent), (2, 1), strict=True):
        memory = start
        for _ in range(writes):
            memory = agent._actor.write(memory, step.written)
        assert (was_reset, bool((memory == step.memory).all())) == (writes == 2, True)


@pytest.mark.parametrize("forced", [False, True])
def test_teacher_forcing_changes_what_is_written_and_not_what_is_scored(forced):
    agent, free = make(None, {"teacher_forcing": forced}), make()
    (first, second), (sampled, _) = episodes_of(agent)[0].steps, episodes_of(free)[0].steps
    assert (first.answers.own.ids == sampled.answers.own.ids).all()
    assert (first.rewards == sampled.rewards).all()
    written = {tuple(ids[mask]) for ids, mask in zip(*second.written, strict=True)}
    references = {x[1].joined(99) for x in agent._curriculum.stages[0].train}
    assert len(written & references) == (4 if forced else 0)
    assert (second.state.ids[:, :6] == second.written.ids[:, :6]).all()


@pytest.mark.parametrize("writes", [1, 2])
def test_the_gradient_reaches_as_many_writes_as_asked(writes):
    agent, counts = make({"gradient_writes": writes}, {"steps": 3}), []
    write = agent.model.write

    def spying(parts, memory, *rest):
        counts.append(memory.requires_grad)
        return write(parts, memory, *rest)

    agent.model.write = spying
    agent.step()
    assert sum(counts) == 2 * 2 * (writes - 1)


def test_each_unfreeze_phase_trains_its_own_parts():
    agent = make({"freeze_embeddings": True}, {"unfreeze_epoch": [1, 2, 3, 4], "epochs": 5})
    reading = {"decoder_cross_attention"}
    phases = [ENCODING | reading, ENCODING, {*reading, "decoder"}, ENCODING | reading]
    assert [set(moved(agent)) for _ in range(5)] == [*phases, set(ACTOR_PARTS) - {"embedding"}]


def test_rates_reach_their_parts_and_do_not_leak_into_the_next_stage():
    # One step of Adam moves a weight by its rate.
    first = {"epochs": 1, "unfreeze_epoch": [[0, 1e-4], 1, 1, 1], "embedding_lr": 2e-3}
    second = {"epochs": 1, "separate_memory_lr": True, "memory_lr": 4e-3}
    agent = make({"stages": [first, second], "batch_size": 8, "lr": 1e-3, "weight_decay": 0.0})
    expected = dict.fromkeys(ACTOR_PARTS, 1e-3)
    slowed = {"decoder": 1e-4, "decoder_cross_attention": 1e-4, "embedding": 2e-3}
    assert moved(agent) == pytest.approx(expected | slowed, rel=0.01)
    memory = {name: 4e-3 for name in ACTOR_PARTS if "attention" in name}
    assert moved(agent) == pytest.approx(expected | memory, rel=0.01)


def test_the_critics_encoder_has_its_own_rate():
    agent = make(None, {"critic_encoder_lr": 0.0})
    before, _, after = (
        agent._updater.critic.named_weights(),
        agent.step(),
        agent._updater.critic.named_weights(),
    )
    assert {k.partition(".")[0] for k in before if (before[k] != after[k]).any()} == {"critic_head"}


def test_the_other_forms_of_an_unfreeze_schedule():
    assert [phase_at(2, epoch, Phase()).name for epoch in range(3)] == ["joint", "joint", "all"]
    rates = actor_rates(make()._curriculum.stages[0].settings, Phase("joint", 1e-5))
    assert {part for part, rate in rates.items() if rate == 1e-5} == {"encoder", "decoder"}
    asked = []
    agent = make(None, {"unfreeze_epoch": lambda x: asked.append(x) or {-1: "fetch"}.get(x)})
    assert ([agent.step()["phase"] for _ in range(2)], asked) == (["fetch"] * 2, [-1, 0, 1])


def test_strategies_choose_the_mode_and_the_turns():
    usual, away, back = RewardMode
    assert [scoring("multi_step", t, 3) for t in (1, 2, 3)] == [
        (usual, 0, None),
        (usual, 1, 0),
        (usual, 2, 1),
    ]
    long = [(away, 0, None), (usual, 1, None), (usual, 2, 1), (back, 0, 2)]
    assert [scoring("long_range", t, 4) for t in (1, 2, 3, 4)] == long
    assert scoring("long_range", 1, 1) == long[0]


def test_the_auxiliary_loss_is_added_and_must_exist():
    settings = {"use_moe_aux_loss": True, "moe_aux_loss_scale": 0.5, "entropy_coef": 0.0}
    record = make({**settings, "model.num_experts": 3}).step()
    assert record["aux_loss"] >= 1
    assert record["loss"] == pytest.approx(record["policy_loss"] + record["aux_loss"] / 2)
    with pytest.raises(ModelError, match="num_experts"):
        make(settings)


def test_stages_end_on_a_threshold_on_patience_or_when_a_listener_says():
    stages = [{"stop_reward": -1.0}, {"patience": 2}, {"epochs": 2}, {}]
    records, events = [], []

    def listener(agent, event, details):
        events.append(event)
        if event == "eval_end" and details["stage"] == 4:
            agent.end_stage()

    agent = make({**STILL, "stages": stages}, listeners=[listener])
    agent.learn(callbacks=[lambda _, record: records.append(record)])
    assert [x["stage"] for x in records] == [1, 2, 2, 2, 3, 3, 4]
    assert list(dict.fromkeys(events)) == [
        *("epoch_start", "reward", "episode_collected", "update_epoch_start", "batch_updated"),
        *("critic_updated", "update_epoch_end", "epoch_end", "eval_episode_end", "eval_end"),
        "stage_end",
    ]
    assert (events.count("stage_end"), agent.learn().steps) == (4, 7)


def test_ending_a_stage_that_has_just_ended_spares_the_next():
    stages, agent = [], make({**STILL, "stages": [{"epochs": 1}, {"epochs": 3}]})

    def end_the_first(agent, record):
        stages.append(record["stage"])
        if record["stage"] == 1:
            agent.end_stage()

    agent.learn(callbacks=[end_the_first])
    assert stages == [1, 2, 2, 2]


def test_the_warm_start_teaches_the_answers_and_fixes_the_rewards_embedding():
    agent = make({"warm_start_epochs": 60, "warm_start_lr": 0.02, "eval_data": "rows"})
    before = agent.reward_embeddings
    assert agent.warm_start()["exact"] > 0.85
    assert agent.reply([("ash n0", "birch")], "birch n0") == "birch"
    warm = agent.reward_embeddings.copy()
    agent.step()
    assert (before != warm).any()
    assert (agent.reward_embeddings == warm).all()


def test_no_stage_trains_on_what_another_holds_out():
    stages = (MRLStage(data="long"), MRLStage(data="short"))
    config = rlnn_torch.MRLConfig(stages=stages, batch_size=4, eval_fraction=0.2)
    both = Curriculum(config, {"long": rows(100), "short": rows(60)}).stages
    trained, held = ({x[0] for s in both for x in getattr(s, k)} for k in ("train", "held_out"))
    assert (len(held) >= 20, trained & held) == (True, set())


def test_a_changed_shared_setting_beats_the_built_in_stages():
    stages = Curriculum(rlnn_torch.MRLConfig(lr=0.5)).stages
    assert [(x.settings.lr, x.settings.update_epochs) for x in stages] == [(0.5, 2)] * 2


def test_a_given_total_outlasts_an_early_stop_and_fewer_stages_are_refused(tmp_path):
    agent = make({"stages": [{"stop_reward": -1.0}] * 2})
    assert (agent.learn().steps, agent.learn().steps, agent.learn(4).steps) == (2, 2, 4)
    agent.save(tmp_path)
    other = make()
    with pytest.raises(rlnn_torch.CheckpointError, match="in stage 2, and there are 1"):
        other.load(tmp_path)
    other.set_weights(agent.weights())
    assert other.reply([{"query": "ash", "answer": "elm"}], "oak") == agent.reply(
        [("ash", "elm")], "oak"
    )
    with pytest.raises(rlnn_torch.DataError, match="history, turn 1"):
        other.reply(["hi", "ok"], "oak")


def test_the_warm_start_keeps_a_stages_frozen_embedding():
    agent = make({"warm_start_epochs": 1}, {"freeze_embeddings": True})
    before = agent.reward_embeddings
    assert agent.warm_start()["loss"] > 0
    assert (agent.reward_embeddings == before).all()


def test_a_model_that_breaks_the_protocol_is_refused():
    model = make().model
    with pytest.raises(ModelError, match="head gave shape"):
        make({"data": "held", "batch_size": 2}, model=model)
    model.parts["decoder"].table = model.parts["embedding"].table
    with pytest.raises(ModelError, match="embedding and decoder share a weight"):
        make(model=model)
    with pytest.raises(ConfigError, match="must not fall"):
        replace(MRLStage(), unfreeze_epoch=(3, 2, 4, 5))


@pytest.mark.slow
def test_rl_alone_learns_to_recall():
    from rlnn_core.memory_rl.recall import STAGES

    agent = rlnn_torch.MRL(rlnn_torch.MRLConfig(stages=(replace(STAGES[0], epochs=30),)))
    before = agent.evaluate()
    after = agent.learn().evaluate()
    assert after.reward > before.reward + 0.15
    assert after.exact > 0.6 > 0.25 > agent.evaluate(wipe_memory=True).exact
