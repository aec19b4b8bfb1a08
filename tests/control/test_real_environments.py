"""Other people's environments, from the command line. They need tests/requirements.txt."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from small_learners import make

import rlnn_jax
import rlnn_torch
from rlnn_core.cli.main import main
from rlnn_core.storage.tensors import read_tensors

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "words",
    [
        "dqn --env Blackjack-v1 --steps 1200",
        "ppo --env Hopper-v5 --recipe mujoco --steps 512",
        "sac --env Hopper-v5 --recipe mujoco --steps 128 learning_starts=100",
        "ppo --env MiniGrid-DoorKey-5x5-v0 --recipe minigrid --steps 512",
        "ppo --env popgym-RepeatPreviousEasy-v0 --recipe memory --steps 512",
        "ppo --env popgym-BattleshipEasy-v0 --recipe memory --steps 512",
        "ppo --env ALE/Pong-v5 --recipe atari --steps 128 num_envs=2",
        "ppo --env envpool/CartPole-v1 --steps 2048",
        "dqn --env envpool/Pong-v5 --steps 128 num_envs=2 learning_starts=100 buffer_size=999",
        "dqn --env gymnax/Breakout-MinAtar --steps 128 learning_starts=100",
    ],
)
def test_it_trains_and_its_score_repeats(words, tmp_path, capsys):
    command = ["train", *words.split(), "eval_episodes=1", "--backend", "torch"]
    assert main([*command, "--out", str(tmp_path)]) == 0
    assert main(["eval", str(tmp_path)]) == 0
    *_, trained, _, again = capsys.readouterr().out.splitlines()
    assert trained.startswith(again)
    last = json.loads((tmp_path / "training_log.jsonl").read_text().splitlines()[-1])
    losses = [x for name, x in last.items() if name.endswith("loss")]
    assert losses
    assert np.isfinite(losses).all()


def test_a_step_of_atari_takes_one_frame_of_the_buffer(tmp_path):
    words = "--env ALE/Pong-v5 --recipe atari --steps 2000 buffer_size=2000 eval_episodes=0"
    assert main(["train", "dqn", *words.split(), "--out", str(tmp_path)]) == 0
    (file,) = tmp_path.glob("checkpoint-2000/*.safetensors")
    stored = sum(x.nbytes for name, x in read_tensors(file).items() if name.startswith("replay."))
    assert 4000 < stored / 2000 < 7300


def test_envpools_atari_scores_the_whole_game_unclipped():
    def score(**options):
        settings = {"env_kwargs": {"max_episode_steps": 900, **options}}
        agent = make(rlnn_torch, "PPO", "envpool/SpaceInvaders-v5", settings=settings)
        return agent.evaluate(episodes=1, sample=True)

    assert score(reward_clip=True) == score() > 50
    assert score(reward_clip=True, episodic_life=True) > 50


def test_envpool_tells_time_limits_from_terminations():
    settings = {"env_kwargs": {"max_episode_steps": 15}}
    rollout = make(rlnn_torch, "PPO", "envpool/CartPole-v1", settings=settings).collect(length=300)
    assert_only_falls_terminate(rollout, limit_wins=True)


def test_gymnax_tells_time_limits_from_terminations():
    settings = {"env_kwargs": {"max_steps_in_episode": 15}}
    rollout = make(rlnn_jax, "PPO", "gymnax/CartPole-v1", settings=settings).collect(length=300)
    assert_only_falls_terminate(rollout)


def assert_only_falls_terminate(rollout, limit_wins=False):
    """EnvPool calls a fall on an episode's last step a truncation."""
    fell = np.abs(rollout.next_observations[..., 2]) > np.radians(12)
    assert np.array_equal(rollout.terminated, fell & ~(rollout.truncated & limit_wins))
    assert fell.any()
    assert (rollout.truncated & ~fell).any()


def test_so_does_gymnax_1():
    """It pins an older Gymnasium, so `make test-all` puts it in a folder of its own."""
    folder = Path(sys.prefix, "gymnax-1")
    assert any(folder.glob("gymnax-1.*"))
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", __file__, "-k", "test_gymnax_tells"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-2000:]


@pytest.mark.parametrize("kind", ["mp4", "gif"])
def test_a_video_has_a_frame_for_each_step(kind, tmp_path):
    import imageio.v2 as imageio

    score = make(rlnn_torch, "PPO").evaluate(episodes=1, video=tmp_path / f"pole.{kind}")
    frames = imageio.mimread(tmp_path / f"pole.{kind}", memtest=False)
    assert frames[0].shape[:2] == (400, 600)
    # A GIF holds equal frames as one that lasts longer.
    assert score - 3 * (kind == "gif") <= len(frames) <= score
    assert np.abs(frames[0][..., :3].astype(int) - frames[-1][..., :3]).max() > 100
    assert [path.name for path in tmp_path.iterdir()] == [f"pole.{kind}"]


def test_an_environment_that_cannot_draw_leaves_no_file(tmp_path):
    with pytest.raises(rlnn_jax.EnvError, match="no video"):
        make(rlnn_jax, "PPO", "gymnax/CartPole-v1").evaluate(video=tmp_path / "pole.gif")
    assert not any(tmp_path.iterdir())
