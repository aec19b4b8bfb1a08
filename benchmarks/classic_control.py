"""Environment steps a second of PPO and SAC, beside SB3, SBX and rlox at the same settings.

Each run is a fresh process, and they take turns. The time includes compiling, but not imports or
building the learner. The last row is the environment alone.
"""

import subprocess
import sys
import time
import tomllib
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
from commands import DEVICE, environment
from timing import ratio

PPO = tomllib.loads(Path(__file__).with_name("ppo_cartpole.toml").read_text())
TASKS = {"ppo": (PPO.pop("env"), PPO.pop("steps")), "sac": ("Pendulum-v1", 2_100)}
CONTENDERS = {
    "ppo": [
        "stable_baselines3",
        "sbx",
        "rlox",
        "rlnn_torch",
        "rlnn_jax",
        "rlnn_mlx",
        "environment",
    ],
    "sac": ["stable_baselines3", "sbx", "rlnn_torch", "rlnn_jax", "rlnn_mlx", "environment"],
}
ROUNDS, RANDOM_STEPS = 3, 100


def learner(algorithm, name):
    """A function that trains for so many steps."""
    env = TASKS[algorithm][0]
    if name == "environment":
        return alone(env)
    library, device = import_module(name), "cpu" if name == "rlnn_mlx" else DEVICE
    if name.startswith("rlnn") and algorithm == "ppo":
        return library.PPO(env, library.PPOConfig(**PPO), device=device).learn
    if name.startswith("rlnn"):
        return library.SAC(
            env, library.SACConfig(learning_starts=RANDOM_STEPS), device=device
        ).learn
    if algorithm == "sac":
        return library.SAC(
            "MlpPolicy", env, learning_starts=RANDOM_STEPS, seed=0, device=device
        ).learn
    sizes = {
        "n_steps": PPO["rollout_steps"],
        "n_epochs": PPO["epochs"],
        "batch_size": PPO["minibatch_size"],
    }
    if name == "rlox":
        return import_module("rlox.algorithms.ppo").PPO(env, PPO["num_envs"], **sizes).train
    envs = import_module("stable_baselines3.common.env_util").make_vec_env(env, PPO["num_envs"])
    return library.PPO("MlpPolicy", envs, seed=0, device=device, **sizes).learn


def alone(name):
    env = gym.make(name)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(100)]

    def step(count):
        for index in range(count):
            if any(env.step(actions[index % len(actions)])[2:4]):
                env.reset()

    return step


def seconds(algorithm, name):
    command, variables = [sys.executable, __file__, algorithm, name], environment(name[5:])
    return float(
        subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL).split()[-1]
    )


def main(algorithm, name=None):
    env, steps = TASKS[algorithm]
    if name is not None:
        learn, start = learner(algorithm, name), time.perf_counter()
        learn(steps)
        print(time.perf_counter() - start)
        return
    names = CONTENDERS[algorithm]
    rounds = np.array([[seconds(algorithm, name) for name in names] for _ in range(ROUNDS)])
    times, peers = dict(zip(names, rounds.T, strict=True)), names[: names.index("rlnn_torch")]
    against = " | ".join(f"Against {peer}" for peer in peers)
    print(f"| {algorithm.upper()}, {env} | Steps a second | {against} |")
    print("|---" * (2 + len(peers)) + "|")
    for name, own in times.items():
        ratios = (ratio(times[peer], own) if name.startswith("rlnn") else "" for peer in peers)
        print(f"| {name} | {steps / np.median(own):,.0f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
