import math
from dataclasses import asdict, replace

import pytest
from folders import ROOT

from rlnn_core.config import (
    ConfigError,
    EntropyFilterConfig,
    apply_overrides,
    get_default_config,
    load_toml_config,
    merge_config,
)
from rlnn_core.language.data.schedule import Plan

DEFAULTS = {
    "model_name": "Qwen/Qwen2.5-1.5B-Instruct",
    "output_dir": "outputs/Qwen-1.5B-MLX-GRPO",
    "run_name": "Qwen-1.5B-MLX-GRPO-gsm8k",
    "lr_scheduler_type": "cosine",
    **dict.fromkeys(("use_compile", "quantize_for_rollouts", "log_jsonl"), True),
    "batch_size": 1,
    "gradient_accumulation_steps": 4,
    "num_epochs": 1,
    "max_train_samples": 0,
    "logging_steps": 1,
    "save_steps": 100,
    "num_generations": 64,
    "max_prompt_length": 512,
    "max_new_tokens": 512,
    "max_completion_length": 1024,
    "eval_steps": 50,
    "eval_samples": 200,
    "eval_every_updates": 25,
    "eval_subset_size": 200,
    "eval_max_new_tokens": 128,
    "seed": 0,
    "learning_rate": 1e-6,
    "warmup_ratio": 0.1,
    "max_grad_norm": 0.1,
    "temperature": 0.7,
    "clip_eps": 0.2,
    "kl_coeff": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "weight_decay": 0.0,
}
BASE = get_default_config()


def test_the_32_defaults():
    ours = asdict(BASE)
    assert len(DEFAULTS) == 32
    assert {k: (ours[k], type(ours[k])) for k in DEFAULTS} == {
        k: (x, type(x)) for k, x in DEFAULTS.items()
    }
    assert (BASE.entropy_filter, BASE.top_p) == (EntropyFilterConfig(False, 0.8), 1)


@pytest.mark.parametrize(
    ("entry", "value"),
    [
        *((f"seed={x}", n) for x, n in {"1e3": 1000, "4.0": 4, "+5": 5, "007": 7}.items()),
        *((f"seed={x}", n) for x, n in {"0x10": 16, "0b11": 3, "0o7": 7}.items()),
        *((f"log_jsonl={word}", True) for word in ("true", " 1", "YES", "On ")),
        *((f"log_jsonl={word}", False) for word in ("False", "0", "no", "off")),
        ("temperature=2", 2.0),
        (' run_name = "a=B" ', '"a=B"'),
        ("run_name=", ""),
        ("data=none", None),
        ("reward_weights=1,.5", (1.0, 0.5)),
        ("rewards=numeric, My.Module:Fn", ("numeric", "My.Module:Fn")),
    ],
)
def test_overrides_are_coerced(entry, value):
    got = getattr(apply_overrides(BASE, [entry]), entry.partition("=")[0].strip())
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    "entry",
    [
        *(f"seed={text}" for text in ("4.5", "1_000", "inf", "true", "", " ", "-3", "1e999")),
        *("temperature=nan", "temperature=0", "top_p=0", "log_jsonl=2", "adam_beta1=1", "seed"),
        *("sead=1", "lora=4", "lora.rank=-1", "entropy_filter.top_entropy_quantile=1.1"),
        *("format_pattern=(", "lr_scheduler_type=wavy", "preset=sb3"),
    ],
)
def test_a_bad_override_is_named(entry):
    with pytest.raises(ConfigError, match=entry.partition("=")[0]):
        apply_overrides(BASE, ["num_epochs=2", entry])


def test_the_last_repeat_wins_and_tables_take_dots():
    config = apply_overrides(BASE, ["seed=1", "entropy_filter.enabled=true", "seed=2"])
    assert config == replace(BASE, seed=2, entropy_filter=EntropyFilterConfig(True, 0.8))


def test_merging_skips_none_and_checks_types():
    assert merge_config(BASE) == merge_config(BASE, {"seed": None, "unknown": None}) == BASE
    assert merge_config(BASE, {}) is not BASE
    assert merge_config(BASE, {"entropy_filter": {"enabled": True}}).entropy_filter.enabled
    for bad in ({"unknown": 1}, {"seed": "1"}, {"log_jsonl": 1}, {"run_name": 3}, {"lora": 3}):
        with pytest.raises(ConfigError, match=next(iter(bad))):
            merge_config(BASE, bad)


def from_toml(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    return load_toml_config(tmp_path / "a.toml")


@pytest.mark.filterwarnings("error")
def test_a_file_may_use_tables(tmp_path):
    text = 'seed = "3"  # ← ½\n[mlx_grpo]\nnum_epochs = 2.0\n[entropy_filter]\nenabled = true'
    expected = replace(BASE, seed=3, num_epochs=2, entropy_filter=EntropyFilterConfig(True))
    assert from_toml(tmp_path, text) == expected
    example = load_toml_config(ROOT / "examples/grpo_addition.toml")
    assert (example.rewards, example.max_updates, example.eval_fraction) == (("numeric",), 40, 0.06)


def test_an_unknown_key_in_a_file_warns_of_the_nearest(tmp_path):
    with pytest.warns(UserWarning, match="'learning_rat'; did you mean 'learning_rate'"):
        assert from_toml(tmp_path, "learning_rat = 1\nseed = 1") == replace(BASE, seed=1)


@pytest.mark.parametrize(
    "line",
    [
        "seed = true",
        "seed = []",
        "seed = [5]",
        "seed = 2020-01-01",
        "log_jsonl = 1",
        "run_name = 1",
    ],
)
def test_a_value_of_another_type_is_refused(tmp_path, line):
    with pytest.raises(ConfigError, match=rf"a\.toml: {line.split()[0]}"):
        from_toml(tmp_path, line)


def test_the_schedule_counts_the_capped_passes():
    plan = Plan(replace(BASE, num_epochs=3, max_train_samples=30, learning_rate=2.0), 100)
    assert plan.total == 3 * 8
    expected = [min(1, u / 2) * (1 + math.cos(math.pi * u / 24)) for u in range(24)]
    assert [plan.learning_rate(u, 24) for u in range(24)] == pytest.approx(expected)
    passes = [[i for u in range(start, start + 8) for i in plan.indices(u)] for start in (0, 8)]
    assert [len(set(each)) for each in passes] == list(map(len, passes)) == [30, 30]
    assert set(passes[0]) != set(passes[1]), "the cap comes after the shuffle"


def test_max_updates_caps_and_steps_insists():
    totals = [
        Plan(replace(BASE, **x), 40).total
        for x in ({"max_updates": 3}, {"max_updates": 99}, {"steps": 99})
    ]
    assert totals == [3, 10, 99]
