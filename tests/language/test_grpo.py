"""GRPO on tiny models: one answer on every backend, however the work is arranged."""

import logging
import re
from dataclasses import fields
from functools import cache, partial
from importlib import import_module

import mlx.core as mx
import mlx_lm
import numpy as np
import plain_language
import pytest
import torch
import transformers
from tiny_models import END, ROWS, SMALL, TOKENS, actor, grpo, sevens

import rlnn_mlx
import rlnn_torch
from rlnn_core import Completions, EntropyFilterConfig, LoRAConfig, RlnnError, Sampling
from rlnn_core.language.model import packing
from rlnn_core.language.model.forward import Sequences

PROMPTS = [(1, 5), (1, 5), (1, 13, 14, 15, 9, 9, 4), (1, 5), (7,)]
SEQUENCES = Sequences(PROMPTS, [[3, 4, 5, END], [END], [8, 8, 6], [9, 3], [4, 4, 4, 4, 4]])
LORA = {"lora": LoRAConfig(4)}


def gradient(agent):
    """Of the first update, from Adam's first moment."""
    agent.step()
    state = agent._state()
    return {k[len("actor.adam.m.") :]: 10 * x for k, x in state.items() if ".adam.m." in k}


def assert_close(ours, theirs, atol):
    assert ours.keys() == theirs.keys()
    assert max(np.abs(x).max() for x in theirs.values()) > 100 * atol
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=atol, err_msg=name)


def plain_log_probs(model, sequences=SEQUENCES):
    """Each row alone through transformers, with no cache and no padding."""
    table = torch.zeros(len(sequences.prompts), sequences.width)
    for row, (prompt, completion) in enumerate(zip(*sequences[:2], strict=True)):
        logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
        table[row, : len(completion)] = logits.log_softmax(-1)[range(len(completion)), completion]
    return table


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_shared_prompts_of_unequal_length_score_as_transformers_does(rl, tiny, family):
    (ours,) = actor(grpo(rl, tiny(family))).replica.score(SEQUENCES)
    np.testing.assert_allclose(ours, plain_log_probs(loaded(tiny(family))).detach(), atol=1e-4)


def test_absolute_positions_skip_the_padding(tiny):
    (ours,) = actor(grpo(rlnn_torch, tiny("gpt2"))).replica.score(SEQUENCES)
    np.testing.assert_allclose(ours, plain_log_probs(loaded(tiny("gpt2"))).detach(), atol=1e-5)


@pytest.mark.slow_on("jax", "mlx")
def test_the_first_gradient_is_that_of_the_plain_computation(rl, tiny):
    seen = {}

    def recorded(prompts, completion_ids, completions, **_):
        seen.update(prompts=prompts, ids=completion_ids, rewards=torch.tensor(sevens(completions)))
        return seen["rewards"]

    agent = grpo(rl, tiny("qwen2"), rewards=[recorded])
    ours, model = gradient(agent), loaded(tiny("qwen2"))
    model.get_input_embeddings().padding_idx = None
    prompts, groups = list(map(agent.tokenizer.encode, seen["prompts"])), seen["rewards"].view(2, 4)
    assert len(set(map(len, prompts))) == 2
    advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-6)
    log_probs = plain_log_probs(model, Sequences(prompts, seen["ids"]))
    (-(advantages.view(8, 1) * log_probs).sum() / sum(map(len, seen["ids"]))).backward()
    assert_close(ours, {name: p.grad.numpy() for name, p in model.named_parameters()}, 1e-5)


def test_lora_and_kl_agree_across_backends(tiny):
    settings = {**LORA, "kl_coeff": 0.5, "entropy_filter": EntropyFilterConfig(True, 0.5)}
    agents = [grpo(import_module(f"rlnn_{b}"), tiny(), settings) for b in ("torch", "jax", "mlx")]
    first, *others = map(gradient, agents)
    assert all(".lora_" in name for name in first)
    for other in others:
        assert_close(other, first, 1e-5)
    kls = [agent.step()["kl"] for agent in agents]
    assert kls[0] > 1e-3
    assert kls == pytest.approx([kls[0]] * 3, rel=1e-2)


def own_sampler(agent):
    """The model's own generator as a user's sampler, so that its log-probs are compared."""
    return lambda model, *arguments: actor(agent()).replica.generate(*arguments)


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0.4}, {"top_k": 3}, {"top_p": 0.7, "top_k": 9, "temperature": 1.7}],
    ids=str,
)
@pytest.mark.slow_on("jax")
def test_the_ratio_is_one_under_every_sampling_setting(rl, tiny, sampling):
    agent = grpo(rl, tiny(), sampling, sampler=own_sampler(lambda: agent))
    assert 0 <= agent.step()["sampler_gap"] < 1e-5


@pytest.mark.parametrize("aggregation", ["token_mean", "row_mean", "row_sum", "dr_grpo"])
def test_accumulation_equals_one_large_batch(tiny, aggregation):
    common = {"aggregation": aggregation, "max_completion_length": 6, "kl_coeff": 0.1}
    common |= {"entropy_filter": EntropyFilterConfig(True, 0.4), "num_iterations": 2}
    common |= {"learning_rate": 1e-4}
    whole = gradient(grpo(rlnn_torch, tiny(), {**common, "batch_size": 4}))
    split = {"batch_size": 1, "gradient_accumulation_steps": 4, "sample_batch_size": 3}
    parts = gradient(grpo(rlnn_torch, tiny(), {**common, **split, "micro_batch_tokens": 24}))
    assert_close(parts, whole, 1e-5)


@pytest.mark.parametrize("rl", ["jax", "mlx"], indirect=True)
@pytest.mark.parametrize("change", [{"micro_batch_tokens": 30}, {"use_compile": False}], ids=str)
@pytest.mark.slow_on("jax")
def test_micro_batches_and_compiling_change_no_gradient(rl, tiny, change):
    agent = grpo(rl, tiny(), change)
    assert actor(agent).replica.compiled == change.get("use_compile", True)
    assert_close(gradient(agent), gradient(grpo(rlnn_torch, tiny())), 1e-5)


def watched(agent):
    """The shapes of the token ids that reach the model, with gradients and without."""
    calls = {True: [], False: []}
    agent.model.lm.base_model.register_forward_pre_hook(
        lambda _, inputs: calls[torch.is_grad_enabled()].append(tuple(inputs[0].shape))
    )
    return calls


def test_a_prompt_is_run_once_and_finished_rows_leave(tiny):
    agent = grpo(rlnn_torch, tiny(), {"num_generations": 16, "max_new_tokens": 30})
    calls, record = watched(agent), agent.step()
    (prefill, *decoded), prompts, completions = calls[False], calls[True][::2], calls[True][1::2]
    assert (prefill[0], sum(rows for rows, _ in completions)) == (2, 32)
    assert sum(rows for rows, _ in prompts) <= len(completions) + 1 < 8
    sampled = 32 * record["completion_length"]
    assert sampled <= 32 + sum(rows for rows, _ in decoded) <= 8 / 7 * sampled < 32 * 30


def test_tokens_with_the_same_past_tie_exactly():
    sequences = Sequences([(1,), (2,), (1,), (1,)], [[5, 6, 7], [5, 6, 7], [5, 8, 7], [5, 6]])
    table = np.array([[1, 2, 3], [4, 5, 6], [1.1, 2.1, 7], [1.2, 2.2, 0]])
    tied = [[1.2, 2.2, 3], [4, 5, 6], [1.2, 2.2, 7], [1.2, 2.2, 0]]
    assert sequences.with_exact_ties(table).tolist() == tied


def test_a_group_without_signal_skips_the_backward_pass_and_changes_nothing(tiny):
    def second_group_only(completions, **_):
        return [1.0] * 4 + sevens(completions)[4:]

    gradients = []
    for kl_coeff, rows in ((0.0, 4), (1e-30, 8)):
        agent = grpo(rlnn_torch, tiny(), {"kl_coeff": kl_coeff}, rewards=[second_group_only])
        calls = watched(agent)
        gradients.append(gradient(agent))
        assert calls[True][1][0] == rows
    assert_close(*gradients, 1e-6)


@pytest.mark.one_backend
def test_an_update_with_nothing_scored_changes_nothing(rl, tiny):
    agent = grpo(rl, tiny(), rewards=[lambda completions: [None] * len(completions)])
    before, record = agent.weights(), agent.step()
    assert (record["unscored"], record["reward_mean"], record["grad_norm"]) == (8, None, 0)
    assert all(np.array_equal(x, before[name]) for name, x in agent.weights().items())


def test_compiled_backends_meet_few_shapes():
    rng, shapes, seen = np.random.default_rng(0), packing.Shapes(True, 100, 50), set()
    for _ in range(500):
        prompts = [(1,) * rng.integers(60, 101)] * 8
        completions = [[1] * length for length in rng.integers(1, 51, 8)]
        parts = list(packing.micro_batches(prompts, completions, range(8), 400, shapes))
        assert sorted(row for part in parts for row in part) == list(range(8))
        for part in parts:
            packed = packing.pack(prompts[: len(part)], [completions[r] for r in part], shapes)
            assert packed.prompt_ids.size + packed.token_ids.size <= 400
            seen.add((packed.prompt_ids.shape, packed.token_ids.shape))
    assert len(seen) < 25


def test_greedy_replies_are_those_of_transformers(rl, tiny):
    agent, model = grpo(rl, tiny(), {"eval_max_new_tokens": 8}), loaded(tiny())
    prompts = [row["prompt"] for row in ROWS[:6]]
    for prompt, reply in zip(prompts, agent.reply(prompts), strict=True):
        ids = torch.tensor([agent.tokenizer.encode(prompt)])
        whole = model.generate(ids, attention_mask=ids > -1, max_new_tokens=8, do_sample=False)
        assert reply == agent.tokenizer.decode(whole[0, ids.shape[1] :].tolist())


@pytest.mark.one_backend
def test_it_learns(rl, tiny):
    agent = grpo(rl, tiny(), {"num_generations": 8})
    before = agent.evaluate()
    assert agent.learn(12).evaluate() > before + 2


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
@pytest.mark.slow_on("jax")
def test_an_export_loads_in_transformers_and_in_mlx_lm(rl, tiny, tmp_path, settings):
    agent = grpo(rl, tiny(), settings).learn(1)
    agent.export(tmp_path / "model")
    (ours,) = actor(agent).replica.score(SEQUENCES)
    assert np.abs(ours - plain_log_probs(loaded(tiny())).detach().numpy()).max() > 0.05
    np.testing.assert_allclose(
        plain_log_probs(loaded(tmp_path / "model")).detach(), ours, atol=1e-4
    )
    model, tokenizer = mlx_lm.load(str(tmp_path / "model"))
    logits = model(mx.array([[7, 4, 4, 4, 4]]))[0]
    np.testing.assert_allclose(logits[:, 4] - mx.logsumexp(logits, axis=1), ours[4], atol=1e-4)
    assert (tmp_path / "model/generation_config.json").exists()
    assert tokenizer.encode("7a") == [TOKENS.index("7"), TOKENS.index("a")]


@pytest.mark.parametrize("settings", [{"kl_coeff": 0.1}, LORA], ids=["full", "lora"])
@pytest.mark.slow
def test_a_checkpoint_goes_on_exactly_and_on_every_backend(tiny, tmp_path, settings):
    straight = grpo(rlnn_torch, tiny(), {**settings, "learning_rate": 1e-3}).learn(1)
    straight.save(tmp_path)
    expected = straight.learn(3).weights()
    for update, backend in ((2, "jax"), (3, "mlx")):
        agent = grpo(import_module(f"rlnn_{backend}"), tiny(), {**settings, "learning_rate": 1e-3})
        agent.load(tmp_path)
        agent.learn(update).save(tmp_path)
    assert_close(agent.weights(), expected, 1e-4)
    straight.load(tmp_path)
    assert_close(straight.weights(), agent.weights(), 0)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
@pytest.mark.slow_on("jax", "mlx")
def test_weights_that_train_stay_float32_under_bfloat16(rl, tiny, settings):
    agent = grpo(rl, tiny(), {**settings, "dtype": "bfloat16", "learning_rate": 1e-6})
    (rough,), before = actor(agent).replica.score(SEQUENCES), agent.weights()
    error = np.abs(rough - plain_log_probs(loaded(tiny())).detach().numpy()).max()
    assert error < 0.2
    assert error > 1e-4 or (rl.ENGINE.name, settings) == ("mlx", {})
    moved = [np.abs(x - before[k]).max() for k, x in agent.learn(1).weights().items()]
    assert 0.5e-6 < max(moved) < 2e-6, "bfloat16 would round so small a step away"


def test_mlx_samples_from_a_4_bit_copy_and_corrects_for_it(tiny):
    settings = {"quantize_for_rollouts": True, "kl_coeff": 0.1, "gradient_accumulation_steps": 5}
    agent = grpo(rlnn_mlx, tiny(), {**settings, "batch_size": 1, "use_compile": False})
    record, copies = agent.step(), [actor(agent).source._sampled_from]
    assert record["sampler_gap"] > 1e-2
    assert record["kl"] == pytest.approx(0, abs=1e-9), "the reference is not quantised"
    for _ in range(2):
        agent.step()
        copies.append(actor(agent).source._sampled_from)
    assert copies[0] is copies[1] is not copies[2], "it is refreshed every ten steps"
    assert copies[2].model.lm.model.layers[0].mlp.up_proj.bits == 4
    assert {x.dtype for x in agent.weights().values()} == {np.dtype("f")}


def test_a_quantised_mlx_model_trains_with_lora(tiny, tmp_path, caplog):
    small = str(tmp_path / "4bit")
    mlx_lm.convert(tiny("qwen2"), small, quantize=True)
    agent = grpo(rlnn_mlx, small, {"quantize_for_rollouts": True, "use_compile": False})
    assert "LoRA is on" in caplog.text
    assert agent.step()["grad_norm"] > 0
    agent.export(tmp_path / "out")
    (ours,) = actor(agent).replica.score(SEQUENCES)
    np.testing.assert_allclose(plain_log_probs(loaded(tmp_path / "out")).detach(), ours, atol=1e-4)
    for backend in ("torch", "jax"):
        with pytest.raises(RlnnError, match="is quantised"):
            grpo(import_module(f"rlnn_{backend}"), small)


def test_what_does_not_apply_is_said_once(tiny, caplog):
    with caplog.at_level(logging.WARNING, "rlnn"):
        grpo(rlnn_torch, tiny(), {"quantize_for_rollouts": True}).learn(2)
    assert caplog.text.count("quantize_for_rollouts does not apply") == 1
    assert caplog.text.count("use_compile does not apply") == 1


BASE = {"num_iterations": 2, "kl_coeff": 0.1, "learning_rate": 2e-3}
CHANGES = {
    "num_generations": [3],
    "max_completion_length": [2],
    "temperature": [0.5],
    "top_k": [3],
    "top_p": [0.5],
    "num_iterations": [1],
    "learning_rate": [1e-3],
    "lr_scheduler_type": ["linear"],
    "warmup_ratio": [1.0],
    "max_grad_norm": [1e-3],
    "adam_beta1": [0.5],
    "adam_beta2": [0.5],
    "weight_decay": [0.5],
    "clip_eps": [0.01],
    "clip_eps_high": [0.01],
    "kl_coeff": [0.0],
    "kl_estimator": ["k2"],
    "entropy_filter": [EntropyFilterConfig(True)],
    "preset": ["trl", "verl", "tunix", "mlx-lm-lora"],
    "loss": ["gspo", "gmpo", "cispo", "sapo", "reinforce"],
    "advantage": ["mean", "batch", "leave_one_out", "whitened"],
    "aggregation": ["row_mean", "row_sum", "dr_grpo"],
}
# Each has a test of its own, here or among those of runs and of data.
ELSEWHERE = {
    *("activation_checkpointing", "load_in_4bit", "shard", "max_staleness"),
    *("sampler_url", "sampler_folder", "sampler_timeout"),
    *("trackers", "tracker_project", "chat_template", "log_samples", "eval_generations"),
    *("export_merged", "export_dtype", "adapter_format", "mask_truncated_completions"),
    *("tools", "environment_factory", "max_turns", "tool_timeout", "stop_strings"),
    *("dynamic_sampling_rounds", "overlong_buffer", "overlong_coef"),
    *("backend", "device", "keep_checkpoints", "tensorboard", "callbacks", "model_name"),
    *("output_dir", "run_name", "data", "eval_data", "answer_column", "num_epochs"),
    *("sample_batch_size", "micro_batch_tokens", "use_compile", "quantize_for_rollouts"),
    *("logging_steps", "log_jsonl", "save_steps", "eval_steps", "eval_samples"),
    *("eval_every_updates", "eval_subset_size", "eval_max_new_tokens"),
    *("reward_model", "data_parallel", "executor", "ray_address", "ray_cpus", "ray_gpus"),
    *("dtype", "lora", "seed", "eval_fraction", "prompt_column", "system_prompt"),
    *("use_chat_template", "max_prompt_length", "rewards", "reward_weights", "format_pattern"),
    *("max_new_tokens", "steps", "max_updates", "max_train_samples", "batch_size"),
    *("gradient_accumulation_steps", "chat_template_kwargs", "revision"),
}


@cache
def trained(folder, **change):
    make = partial(grpo, rlnn_torch, folder, {**BASE, **change})
    return plain_language.side_by_side(make, plain_language.GRPO, sevens, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (x.name, value)
        for x in fields(SMALL)
        if x.name not in ELSEWHERE
        for value in CHANGES[x.name]
    ],
)
def test_each_setting_gives_the_papers_update(tiny, name, value):
    base = {"learning_rate": 1e-2} if value == "verl" else {}  # So that its dual clip bites.
    if name == "entropy_filter":
        # Most embeddings then get only the KL's first gradient, which is rounding, and Adam
        # would blow that up.
        base = {"kl_coeff": 0.0}
    usual, changed = trained(tiny(), **base), trained(tiny(), **base, **{name: value})
    for (ours, record), (theirs, expected) in (usual, changed):
        assert plain_language.distance(ours, theirs) < 1e-3
        assert record["loss"] == pytest.approx(expected["loss"], rel=1e-4, abs=1e-5)
    assert plain_language.distance(changed[1][0], usual[1][0]) > 1e-2, "the change must show"


def drawn(folder, settings):
    """The prompts and the completions of each update."""
    updates = []

    def noting(prompts, completion_ids):
        updates.append((prompts, completion_ids))
        return [0.0] * len(prompts)

    grpo(rlnn_torch, folder, {"max_new_tokens": 1, **settings}, rewards=[noting]).learn()
    return updates


@pytest.mark.parametrize(
    ("settings", "prompts"),
    [
        ({"max_updates": 2, "batch_size": 3}, [3, 3]),
        ({"max_updates": 1, "gradient_accumulation_steps": 3}, [6]),
        ({"max_train_samples": 3}, [2, 1]),
        ({"max_train_samples": 3, "max_updates": 1, "steps": 3}, [2, 1, 2]),
        ({"eval_fraction": 0.75, "batch_size": 6}, [6, 4]),
    ],
)
def test_the_settings_count_each_updates_prompts(tiny, settings, prompts):
    assert [len(x) / SMALL.num_generations for x, _ in drawn(tiny(), settings)] == prompts


def test_a_seed_repeats_and_completions_end_at_their_limit(tiny):
    first, again, other = (
        drawn(tiny(), {"steps": 1, "max_new_tokens": 3, "seed": seed})[0] for seed in (0, 0, 1)
    )
    assert first == again
    assert (first[0] == other[0], first[1] == other[1]) == (False, False)
    assert all(len(ids) == 3 or (len(ids) < 3 and ids[-1] == END) for ids in first[1] + other[1])


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "<turn>ab1<end><turn>"),
        ({"prompt_column": "other"}, "<turn>c2<end><turn>"),
        ({"system_prompt": "cc"}, "<turn>cc<end><turn>ab1<end><turn>"),
        ({"use_chat_template": False}, "ab1"),
        ({"max_prompt_length": 4}, "<turn>1<end><turn>"),
    ],
)
def test_the_settings_shape_what_the_model_reads(tiny, settings, text):
    rows, read = [{"prompt": "ab1", "other": "c2"}], []
    agent = grpo(rlnn_torch, tiny(), settings, data=rows, eval_data=rows)
    agent.model.lm.base_model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    agent.step()
    assert "".join(TOKENS[token] for token in read[0][0]) == text


def test_named_rewards_are_weighted(tiny):
    settings = {"rewards": ("tiny_models:sevens", "format"), "reward_weights": (2.0, 9.0)}
    record = grpo(rlnn_torch, tiny(), {**settings, "format_pattern": ".*[0-4]"}).step()
    texts = []
    grpo(
        rlnn_torch, tiny(), rewards=[lambda completions: texts.extend(completions) or [0] * 8]
    ).step()
    matching = np.mean([bool(re.fullmatch(".*[0-4]", text)) for text in texts])
    assert 0 < matching < 1
    assert record["reward_mean"] == pytest.approx(2 * np.mean(sevens(texts)) + 9 * matching)


def test_lora_adds_alpha_over_rank_times_its_product(tiny, tmp_path):
    agent = grpo(rlnn_torch, tiny(), {"lora": LoRAConfig(2, 6.0, ("q_proj",))}).learn(1)
    agent.export(tmp_path / "model")
    adapters, layer = agent.weights(), "model.layers.0.self_attn.q_proj"
    first, second = (adapters[name] for name in sorted(adapters) if name.startswith(layer))
    assert (len(adapters), first.shape, second.shape) == (4, (2, 64), (64, 2))
    new, old = (loaded(x).state_dict()[f"{layer}.weight"] for x in (tmp_path / "model", tiny()))
    assert_close({layer: (new - old).numpy()}, {layer: 3 * second @ first}, 1e-6)


@pytest.mark.parametrize(
    ("part", "same_as"),
    [
        ({"estimator": rlnn_torch.GroupAdvantage(scale="none")}, {"advantage": "mean"}),
        (
            {"policy_loss": rlnn_torch.ClippedPolicyLoss(reduce="row_mean")},
            {"aggregation": "row_mean"},
        ),
        ({"policy_loss": lambda *arrays: rlnn_torch.policy_loss(*arrays)}, {}),
    ],
)
def test_parts_can_be_swapped(tiny, part, same_as):
    swapped = grpo(rlnn_torch, tiny(), {"micro_batch_tokens": 24}, **part)
    assert_close(gradient(swapped), gradient(grpo(rlnn_torch, tiny(), same_as)), 1e-5)


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.zeros(3, 3))

    def prefill(self, token_ids, lengths, room):
        return self.extend(token_ids, ())

    def extend(self, token_ids, cache):
        return torch.eye(3)[token_ids], cache

    def select(self, cache, rows):
        return cache

    def head(self):
        return self.table, None


class Letters:
    stop_ids = (0,)

    def encode(self, prompt):
        return [1] * len(prompt)

    def decode(self, token_ids):
        return "".join("017"[token] for token in token_ids)


def test_a_users_own_model_and_tokenizer_train():
    agent = grpo(rlnn_torch, "unused", {"learning_rate": 0.3}, model=Bigram(), tokenizer=Letters())
    assert agent.learn(10).reply(["a"]) == ["77777"]


def test_a_samplers_mismatch_is_corrected(tiny):
    def sampler(shift):
        def sample(model, prompts, sampling, uniform):
            assert (sampling, uniform.shape) == (Sampling(5, (END,)), (8, 5))
            ids, log_probs = actor(agents[-1]).replica.generate(prompts, sampling, uniform)
            return Completions(ids, [np.add(row, shift) for row in log_probs])

        return sample

    agents, norms = [], []
    for shift in (0.0, np.log(4), -9.0):
        agents.append(grpo(rlnn_torch, tiny(), sampler=sampler(shift)))
        norms.append(agents[-1].step()["grad_norm"])
    assert norms == pytest.approx([norms[0], norms[0] / 4, norms[0] * 2], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "parts", "words"),
    [
        ("llama", {"lora": LoRAConfig(2, targets=("qproj",))}, {}, "this model's layers are"),
        ("gpt2", {"max_new_tokens": 1020}, {}, "exceed the 1024"),
        ("llama", {}, {"estimator": rlnn_torch.GAE()}, "which GRPO cannot give"),
        ("llama", {}, {"model": torch.nn.Linear(1, 1)}, "must have prefill"),
        ("llama", {}, {"sampler": lambda *_: Completions([[99]] * 8)}, "ids below 16"),
        ("llama", {"loss": "sapo", "clip_eps_high": 0.3}, {}, "no meaning"),
        ("llama", {"learning_rate": 1e30}, {}, "not finite"),
    ],
)
def test_what_cannot_work_is_refused(tiny, family, settings, parts, words):
    with pytest.raises(RlnnError, match=words):
        grpo(rlnn_torch, tiny(family), settings, **parts).learn(3)


def test_the_filters_entropy_is_over_the_whole_vocabulary(tiny):
    plain, cut = (
        actor(grpo(rlnn_torch, tiny(), x)).replica.score(SEQUENCES, entropy=True)
        for x in ({}, {"top_k": 1})
    )
    assert np.array_equal(plain[1], cut[1])
    assert not np.array_equal(plain[0], cut[0])


def test_copies_of_a_long_prompts_cache_count_towards_a_micro_batch():
    parts = packing.micro_batches(
        [(1,) * 480] * 256, [[1, 1]] * 256, range(256), 992, packing.EXACT
    )
    assert set(map(len, parts)) == {16}
