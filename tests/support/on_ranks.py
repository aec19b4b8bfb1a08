"""What test_data_parallel.py runs on each rank, and also alone."""

import json
import sys
from functools import partial
from importlib import import_module

import numpy as np
from folders import CASES_FOLDER
from post_training import DATA, learner
from small_learners import make
from small_memory import recall
from tiny_models import grpo, sevens, token_ppo

from rlnn_core import EntropyFilterConfig, high_entropy_mask, whiten
from rlnn_core.cli.main import main


def moments(agent):
    """Adam's first moments are sums of gradients, which show an error that its steps would hide."""
    return {k: x for k, x in agent._state().items() if ".adam." in k and ".m." in f"{k}."}


def one_row_with_signal(completions):
    return [1.0] + [0.0] * (len(completions) - 1)


def against_the_best(completions):
    """Right only if a rank is given whole groups."""
    groups = np.reshape(sevens(completions), (-1, 3))
    return (groups - groups.max(axis=1, keepdims=True)).ravel()


class Talk:
    def reset(self):
        return None

    def step(self, text):
        return "a", len(text), False


def results(rl, folder, parallel):
    # The last minibatch of 3 steps is one row, which leaves a rank with none.
    settings = {"num_envs": 3, "rollout_steps": 1, "minibatch_size": 2, "epochs": 2}
    settings |= {"normalize_observations": True, "data_parallel": parallel}
    ppo = make(rl, "PPO", "Pendulum-v1", settings=settings)
    found = {"ppo_metrics": [[x for _, x in sorted(ppo.step().items())] for _ in range(3)]}
    found |= {f"ppo.{name}": x for name, x in ppo.weights().items()}
    settings = {"num_generations": 3, "learning_rate": 1e-4, "data_parallel": parallel}
    filtered = {"entropy_filter": EntropyFilterConfig(True, 0.5), "advantage": "whitened"}
    agent = grpo(rl, folder, {**settings, **filtered}, rewards=[against_the_best])
    records = [agent.step()]
    found |= {f"grpo.{name}": x for name, x in moments(agent).items()}
    single = {**settings, "batch_size": 1, "num_generations": 1, "advantage": "mean"}
    lone = grpo(
        rl,
        folder,
        single,
        rewards=[one_row_with_signal],
        estimator=rl.GroupAdvantage(singleton="reward"),
    )
    records.append(lone.step())
    found |= {f"lone.{name}": x for name, x in moments(lone).items()}
    with_critic = token_ppo(rl, folder, settings)
    records.append(with_critic.step())
    found |= {f"token_ppo.{name}": x for name, x in moments(with_critic).items()}
    playing = {"max_new_tokens": 20, "stop_strings": ("1", "2", "3"), "dynamic_sampling_rounds": 1}
    talker = grpo(rl, folder, {**settings, **playing, "rewards": ()}, environment_factory=Talk)
    records.append(talker.step())
    found |= {f"talker.{name}": x for name, x in moments(talker).items()}
    for kind in DATA:
        own = {"batch_size": 3, "data_parallel": parallel}
        own |= {"teacher_name": folder, "divergence": "jsd"} if kind == "Distill" else {}
        stage = learner(rl, kind, folder, own)
        stage._actor.set_weights({k: x * np.float32(0.9) for k, x in stage.weights().items()})
        found[f"{kind}_metrics"] = [stage.evaluate(), *(x for _, x in sorted(stage.step().items()))]
        found |= {f"{kind}.{name}": x for name, x in moments(stage).items()}
    memory = recall(
        rl, {"data_parallel": parallel, "batch_size": 5, "model.norm_type": "positional"}
    )
    found["mrl_metrics"] = [x for _, x in sorted(memory.step().items()) if isinstance(x, float)]
    found |= {f"mrl.{name}": x for name, x in moments(memory).items()}
    found["mrl_statistic"] = memory.weights()["memory_attention.layer0_norm_ema_rms"]
    names = ("loss", "grad_norm", "reward_mean", "completion_length")
    return {**found, "grpo_metrics": [[x[k] for k in names] for x in records]}, agent


def shard_cases(ranks):
    cases = {x["id"]: x for x in json.loads((CASES_FOLDER / "faults.json").read_text())["cases"]}
    for name, fn, first, axis, owners in (
        ("B29", partial(high_entropy_mask, quantile=0.5), "entropy", 0, "rank_of_row"),
        ("B30", partial(whiten, ddof=1), "advantages", 1, "rank_of_column"),
    ):
        inputs = cases[name]["inputs"]
        own = partial(np.compress, np.equal(inputs[owners], ranks.rank), axis=axis)
        got = ranks.globally(fn, own(inputs[first]), own(inputs["mask"]), axis=axis)
        np.testing.assert_allclose(got, own(cases[name]["expected"]), atol=1e-9)


if __name__ == "__main__":
    backend, folder = sys.argv[1:]
    rl = import_module(f"rlnn_{backend}")
    rl.ENGINE.tune_for_tiny_arrays()
    found, agent = results(rl, folder, True)
    ranks = agent.runtime.ranks
    if backend == "jax":
        assert len(agent.model.head()[0].devices()) == 2
    else:
        assert ranks.size == 2
        shard_cases(ranks)
        flags = ["--env", "CartPole-v1", "--steps", "64", "rollout_steps=4", "eval_episodes=1"]
        assert main(["train", "ppo", *flags, "--out", "run"]) == 0
        agent.export("exported")
        assert main(["resume", "run", "--steps", "96"]) == 0
    np.savez(f"rank{ranks.rank}.npz", **found)
