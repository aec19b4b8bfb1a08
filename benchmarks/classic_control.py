"""Environment steps a second of PPO and SAC, beside their peers at the same settings.

    python benchmarks/classic_control.py WORKLOAD... [--rounds 3]

Each run is a fresh process, and they take turns. The time includes compiling, but not imports or
building the learner. Against rejax, "once compiled" is the time of as many steps again.
"""

import argparse
import json
import subprocess
import sys
import time
import tomllib
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from commands import DEVICE, environment
from timing import ratio


class Workload(NamedTuple):
    env: str
    steps: int
    peers: list[str]
    ours: list[str]
    settings: dict


PPO = tomllib.loads(Path(__file__).with_name("ppo_cartpole.toml").read_text())
CARTPOLE, STEPS = PPO.pop("env"), PPO.pop("steps")
WIDE = PPO | {"num_envs": 1024, "rollout_steps": 32, "minibatch_size": 8192}
MUJOCO = {"num_envs": 1, "rollout_steps": 2048, "minibatch_size": 64, "epochs": 10}
LSTM = PPO | {"network": "lstm", "memory_size": 64, "sequence_length": 16}
SB3, BOTH = "stable_baselines3", ["torch", "jax"]
WORKLOADS = {
    "ppo": Workload(CARTPOLE, STEPS, [SB3, "sbx", "rlox"], [*BOTH, "mlx"], PPO),
    "sac": Workload("Pendulum-v1", 2_100, [SB3, "sbx"], [*BOTH, "mlx"], {"learning_starts": 100}),
    "gymnax-8": Workload(f"gymnax/{CARTPOLE}", 512_000, ["rejax"], ["jax"], PPO),
    "gymnax-1024": Workload(f"gymnax/{CARTPOLE}", 2**21, ["rejax"], ["jax"], WIDE),
    "batched-1024": Workload(
        CARTPOLE, 2**21, ["rejax"], ["torch"], WIDE | {"vectorization": "batched"}
    ),
    "gymnax-4096": Workload(
        f"gymnax/{CARTPOLE}",
        2**23,
        ["rejax"],
        ["jax"],
        WIDE | {"num_envs": 4096, "minibatch_size": 2**15},
    ),
    "masked": Workload("Taxi-v4", 40_960, ["sb3_contrib"], BOTH, PPO | {"action_mask": True}),
    "recurrent": Workload(CARTPOLE, 30_720, ["sb3_contrib"], BOTH, LSTM),
    "half-cheetah": Workload("HalfCheetah-v5", 20_480, [SB3], BOTH, MUJOCO),
}


class Masked(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s).astype(bool)


def of_rlnn(work, backend):
    rl, device = import_module(f"rlnn_{backend}"), "cpu" if backend == "mlx" else DEVICE
    name = "SAC" if "learning_starts" in work.settings else "PPO"
    config = getattr(rl, f"{name}Config")(**work.settings)
    agent = getattr(rl, name)(work.env, config, device=device)
    return lambda steps: agent.learn(agent.steps + steps)


def of_rejax(work):
    import jax
    import rejax

    own = work.settings
    algorithm = rejax.PPO.create(
        env=CARTPOLE,
        agent_kwargs={"activation": "tanh"},
        num_envs=own["num_envs"],
        num_steps=own["rollout_steps"],
        num_epochs=own["epochs"],
        num_minibatches=own["num_envs"] * own["rollout_steps"] // own["minibatch_size"],
        max_grad_norm=0.5,
        total_timesteps=work.steps,
        eval_freq=work.steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda _, state, __: state.global_step)
    train = jax.jit(algorithm.train)
    return lambda _: jax.block_until_ready(train(jax.random.PRNGKey(0)))


def of_baselines(work, name):
    library, own = import_module(name), work.settings
    if "learning_starts" in own:
        return library.SAC("MlpPolicy", work.env, **own, seed=0, device=DEVICE).learn
    sizes = {"n_steps": own["rollout_steps"], "n_epochs": own["epochs"]}
    sizes["batch_size"] = own["minibatch_size"]
    if name == "rlox":
        return import_module("rlox.algorithms.ppo").PPO(work.env, own["num_envs"], **sizes).train
    make = import_module("stable_baselines3.common.env_util").make_vec_env
    envs = make(work.env, own["num_envs"], wrapper_class=Masked if "action_mask" in own else None)
    sizes |= {"seed": 0, "device": DEVICE}
    if "memory_size" in own:  # One LSTM under both heads, as rlnn has.
        shared = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
        return library.RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=shared, **sizes).learn
    kind = library.MaskablePPO if "action_mask" in own else library.PPO
    return kind("MlpPolicy", envs, **sizes).learn


def measure(work, name):
    if name == "rejax":
        learn = of_rejax(work)
    else:
        learn = (of_rlnn if name in work.ours else of_baselines)(work, name)
    seconds = []
    for _ in range(1 + ("rejax" in work.peers)):
        start = time.perf_counter()
        learn(work.steps)
        seconds.append(time.perf_counter() - start)
    return seconds


def measured(workload, name):
    command = [sys.executable, __file__, workload, "--only", name]
    output = subprocess.check_output(command, env=environment(name), stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def compare(workload, rounds):
    work = WORKLOADS[workload]
    names = work.peers + work.ours
    found = np.array([[measured(workload, name) for name in names] for _ in range(rounds)])
    for label, columns in zip(("", ", once compiled"), found.T, strict=False):
        times = dict(zip(names, columns, strict=True))
        rates = {name: f"{work.steps / np.median(x):,.0f}" for name, x in times.items()}
        for name in work.ours:
            against = (f"{ratio(times[x], times[name])} {x} ({rates[x]})" for x in work.peers)
            print(
                f"| {workload}{label} | {name} | {rates[name]} | {'; '.join(against)} |", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=[x for x in WORKLOADS if "4096" not in x],
        help=", ".join(WORKLOADS),
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(WORKLOADS[options.workloads[0]], options.only)))
        return
    print("| Workload | Backend | Steps a second | Against |\n|---|---|---|---|")
    for workload in options.workloads:
        compare(workload, options.rounds)


if __name__ == "__main__":
    main()
