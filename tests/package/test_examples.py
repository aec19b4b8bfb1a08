import runpy

import numpy as np
import pytest
from folders import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_a_users_own_modules_train_and_resume(rl, tmp_path):
    example = runpy.run_path(str(EXAMPLES / f"own_modules_{rl.ENGINE.name}.py"))
    for agent, twin in zip(example["agents"](), example["agents"](), strict=True):
        start = agent.weights()
        trained = agent.learn(1024).weights()
        assert all((start[k] != trained[k]).any() for k in start if not k.startswith("target_q."))
        agent.save(tmp_path)
        twin.load(tmp_path)
        assert twin.evaluate(episodes=1) == agent.evaluate(episodes=1)


@pytest.mark.slow
def test_the_single_file_ppo_learns_with_any_import(rl):
    source, example = (EXAMPLES / "single_file_ppo.py").read_text(), {"__name__": "example"}
    assert source.count("import rlnn_torch") == 1
    exec(source.replace("import rlnn_torch", f"import {rl.__name__}"), example)
    lengths = example["train"](updates=8)
    assert np.mean(lengths[-20:]) > 2 * np.mean(lengths[:40])


@pytest.mark.slow
def test_the_flax_loop_learns_inside_one_jit():
    example = runpy.run_path(str(EXAMPLES / "flax_loop.py"))
    rewards = example["train"](example["jax"].random.key(0))
    assert rewards[0] < 0.1 < 0.18 < rewards[-5:].mean()


@pytest.mark.slow
def test_the_mlx_lm_loop_raises_its_reward(tiny):
    example = runpy.run_path(str(EXAMPLES / "mlx_lm_loop.py"))
    example["mx"].random.seed(0)
    rewards = example["train"](tiny("qwen3"), "abc", learning_rate=1e-2)
    assert rewards[-1] > rewards[0] + 2


def test_the_tensordict_holds_what_torchrl_would_write():
    from torchrl.objectives.value import GAE

    example = runpy.run_path(str(EXAMPLES / "torchrl_tensordict.py"))
    data, critic = example["rollout_and_critic"]()
    theirs = GAE(gamma=0.99, lmbda=0.95, value_network=critic)(data.clone())
    ours = example["add_advantages"](data)
    for key in ("advantage", "value_target"):
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-5)
