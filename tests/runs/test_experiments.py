"""Recipes, the user's own environments, the best checkpoint, sweeps and their plots."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from small_runs import DQN, dqn, edit_config

from rlnn_core import ConfigError, PPOConfig, SACConfig
from rlnn_core.cli.main import main
from rlnn_core.config import apply_recipe
from rlnn_core.config.recipes import recipe, recipe_for, recipe_names
from rlnn_core.config.sources import merge
from rlnn_core.runs.algorithms import ALGORITHMS
from rlnn_core.runs.interquartile import interquartile_mean, summarised
from rlnn_core.runs.log import read_log
from rlnn_core.runs.sweep import trials

pytestmark = pytest.mark.usefixtures("scratch")
PPO = ["ppo", "--backend", "torch", "--steps", "64", "num_envs=2", "rollout_steps=16"]
OWN = """
import gymnasium as gym
from toy_envs import Countdown

gym.register("Own{n}-v0", Countdown, disable_env_checker=True)

def make(limit=9):
    return gym.wrappers.TimeLimit(Countdown(), limit)

class Times(gym.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward

def watch(agent, record):
    record["saw"] = sorted({{"score", "recent_return", "episode_returns"}} & record.keys())
"""


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def records(run="run"):
    return read_log(Path(run, "training_log.jsonl"))


@pytest.mark.parametrize(
    ("n", "words", "score"),
    [
        (0, ["--env", "own0:Own0-v0"], 6),
        (1, ["--env", "own1:make", "env_kwargs.limit=2"], 3),
        (
            2,
            [
                "--env",
                "own2.py:make",
                "wrappers=own2.py:Times(by=10),ClipReward(0, 25),RecordEpisodeStatistics",
            ],
            55,
        ),
    ],
)
def test_code_in_the_working_folder_trains_and_is_scored_later(n, words, score, capsys):
    Path(f"own{n}.py").write_text(OWN.format(n=n))
    assert main(["train", *PPO, *words, "--out", "run"]) == 0
    assert summary()["final_score"] == records()[-1]["recent_return"] == score
    assert main(["eval", "run"]) == 0
    assert f"return: {score}." in capsys.readouterr().out.splitlines()[-1]


def test_a_callback_sees_the_score():
    Path("own3.py").write_text(OWN.format(n=3))
    assert dqn("callbacks=own3:watch", "eval_steps=64") == 0
    usual = ["episode_returns", "recent_return"]
    assert [line["saw"] for line in records()] == [usual, [*usual, "score"], usual]


@pytest.mark.parametrize(
    "setting", [{"env_kwargs": {"sutton_barto_reward": True}}, {"wrappers": ["TimeLimit(5)"]}]
)
def test_a_strangers_arguments_reach_no_code_without_trust(setting, capsys):
    dqn()
    edit_config(**setting)
    assert main(["eval", "run"]) != 0
    assert "--trust-code" in capsys.readouterr().err
    assert main(["eval", "run", "--trust-code"]) == 0


@pytest.mark.parametrize("name", recipe_names())
def test_every_setting_of_a_recipe_exists_and_its_file_prints(name, capsys):
    for algorithm, settings in recipe(name).algorithms.items():
        usual = ALGORITHMS[algorithm].config()
        assert apply_recipe(usual, name) == merge(usual, settings) != usual
    assert main(["recipes", name]) == main(["recipes"]) == 0
    assert capsys.readouterr().out.count(recipe(name).about) == 2


@pytest.mark.parametrize(
    ("env", "name"),
    [
        *[("Hopper-v5", "mujoco"), ("ale_py:ALE/Pong-v5", "atari"), ("CartPole-v1", None)],
        *[("MiniGrid-Empty-5x5-v0", "minigrid"), ("popgym-RepeatFirstEasy-v0", "memory")],
    ],
)
def test_each_family_has_its_recipe(env, name):
    assert recipe_for(env, PPOConfig()) == name


def test_a_recipe_is_suggested_and_a_wrong_one_refused(caplog):
    main(["train", *PPO, "--env", "popgym-NoSuch-v0"])
    assert "add --recipe memory" in caplog.text
    with pytest.raises(ConfigError, match="memory recipe is for ppo, and not sac"):
        apply_recipe(SACConfig(), "memory")
    with pytest.raises(ConfigError, match="mean 'mujoco'"):
        apply_recipe(SACConfig(), "mojoco")


def test_a_recipe_gives_way_to_the_command_line(capsys):
    words = ["--recipe", "memory", "network=mlp", "eval_episodes=0", "eval_steps=32"]
    assert main(["train", *PPO, "--env", "CartPole-v1", *words, "--out", "run"]) == 0
    stored = json.loads(Path("run/config.resolved.json").read_text())
    assert (stored["network"], stored["gamma"], stored["steps"]) == ("mlp", 0.95, 64)
    assert (summary()["final_score"], summary()["best"]["by"]) == (None, "recent_return")
    assert not any("score" in line for line in records())
    assert main(["eval", "run"]) != 0
    assert "add eval_episodes=20" in capsys.readouterr().err
    assert main(["eval", "run", "eval_episodes=2", "--sample"]) == 0
    assert "mean of 2 sampled episodes" in capsys.readouterr().out


def test_the_best_checkpoint_outlives_worse_ones_and_any_is_scored(capsys):
    assert dqn("eval_steps=32", "save_steps=32", "keep_checkpoints=2", "--steps", "320") == 0
    assert main(["resume", "run", "--steps", "384"]) == 0
    scores = {line["steps"]: line["score"] for line in records()}
    best = max(scores, key=scores.get)
    assert best < 352, "the test needs a best that pruning would have taken"
    assert summary()["best"] == {"by": "score", "value": scores[best], "steps": best}
    Path("run/checkpoint-352").rename("alone")
    for path, steps in [("run/best", best), ("alone", 352), ("run/checkpoint-384", 384)]:
        assert main(["eval", path, "eval_episodes=1"]) == 0
        assert float(capsys.readouterr().out.splitlines()[-1].split()[2]) == scores[steps]


def test_the_best_starts_afresh_on_another_task():
    assert main(["train", *PPO, "--env", "CartPole-v1", "eval_steps=32", "--out", "run"]) == 0
    assert main(["resume", "run", "--steps", "96", "wrappers=TimeLimit(5)"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["best"]["value"] == 5
    Path("run/signature.json").unlink()
    assert main(["eval", "run"]) == 2
    assert main(["eval", "run", "wrappers=TimeLimit(5)"]) == 0


def test_replacing_a_recipes_wrappers_is_named(capsys):
    assert main(["config", "ppo", "--recipe", "atari", "env_kwargs.mode=0"]) == 0
    assert not capsys.readouterr().err
    assert main(["config", "ppo", "--recipe", "atari", "wrappers=TimeLimit(5)"]) == 0
    assert "this run lacks AtariPreprocessing" in capsys.readouterr().err


def test_the_interquartile_mean_and_its_interval():
    assert interquartile_mean(np.array([900, 1, 2, 3, 6, -70, 8, 0])) == 3
    table = np.random.default_rng(0).normal(size=(40, 300))
    table[1:, 0] = np.nan
    middle, low, high = summarised(table)
    assert middle[0] == low[0] == high[0] == table[0, 0]
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.98


def test_a_grid_is_checked_whole_and_its_names_are_plain():
    base = replace(ALGORITHMS["ppo"].config(), env="CartPole-v1")
    planned = trials(base, {"hidden": ["[8,8]", "4"], "env": ["../a b"]}, [3, 4])
    assert [(x.config.hidden, x.config.seed) for x in planned] == [
        (hidden, seed) for hidden in [(8, 8), (4,)] for seed in (3, 4)
    ]
    assert len({x.name for x in planned if Path(x.name).name == x.name}) == 4
    with pytest.raises(ConfigError, match="gamma"):
        trials(base, {"gamma": ["0.9", "7"]}, [0])


@pytest.mark.slow
def test_a_sweep_is_its_runs_goes_on_where_it_stopped_and_plots(capsys):
    command = ["sweep", "dqn", *DQN, "--seeds", "2", "--grid", "gamma=0.5,0.9", "--jobs", "2"]
    assert main([*command, "--out", "sweep"]) == 0
    assert "gamma=0.9: " in capsys.readouterr().out
    dqn("gamma=0.9", "--seed", "1")
    one = Path("sweep/gamma=0.9,seed=1")
    assert [x.get("loss") for x in records(one)] == pytest.approx(
        [x.get("loss") for x in records()]
    )
    (one / "summary.json").unlink()
    assert main([*command, "--out", "sweep"]) == 0
    assert capsys.readouterr().out.count(",seed=") == 1
    assert summary(one)["final_score"] == summary()["final_score"]
    assert main([*command, "batch_size=8", "--out", "sweep"]) != 0
    assert "has other settings" in capsys.readouterr().err
    assert main(["plot", "sweep", "--out", "curves.svg"]) == 0
    assert "gamma=0.5 (IQM of 2 runs, 95% interval)" in Path("curves.svg").read_text()
