"""What test_ray.py runs in a process of its own. Each part prints its name once it has held."""

import json
import os
import signal
import sys
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

import psutil
import pytest
from toy_graph import DATA, MODELS, call, scaling, training

from rlnn_core.cli.main import main
from rlnn_core.dataflow import Executor, ParamReallocHook, RayExecutor, WorkerError


def toy_calls():
    first, train = scaling("a", "tokens", "scaled", n_seqs=3), training(n_seqs=2)
    train.add_post_hook(ParamReallocHook(target="ema", eta=0.25))
    return [first, train, scaling("b", "scaled", "again", model="ema")]


def toy_graphs(executor):
    local = Executor(toy_calls(), MODELS)
    for _ in range(3):
        assert executor.run(DATA).data == local.run(DATA).data
    print("same results and overlap")


def only_loopback():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in family)
    addresses = {x.laddr.ip for p in family for x in p.net_connections() if x.status == "LISTEN"}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, addresses
    print("only loopback")


def deaths(executor):
    os.kill(executor.ask("fixed", "pid"), signal.SIGKILL)
    assert len(executor.run(DATA).data["again"]) == 4
    print("a fixed replica restarts")
    assert executor._restarting() == set()
    os.kill(executor.ask("net", "pid"), signal.SIGKILL)
    with pytest.raises(WorkerError, match="worker died"):
        executor.run(DATA)
    print("a trained replica's death is an error")


def kill_in_mid_step(completions, trainer_state, **_):
    """A reward, so it runs after this step's sampling and before its training."""
    if trainer_state.global_step == 1 and Path("victim").exists():
        os.kill(int(Path("victim").read_text()), signal.SIGKILL)
        Path("victim").unlink()
        time.sleep(0.5)
    return [text.count("7") + 0.1 * len(text) for text in completions]


def name_victim(agent, record):
    if record["update"] == 1:
        worker = agent.executor._workers[agent.executor._primary["actor"]]
        Path("victim").write_text(
            str(agent.executor._wait([worker.__ray_call__.remote(lambda _: os.getpid())])[0])
        )


def language_model(folder):
    settings = [f"model_name={folder}", "max_new_tokens=4", "eval_max_new_tokens=4", "save_steps=1"]
    settings += ["num_generations=4", "learning_rate=1e-2", "rewards=on_ray:kill_in_mid_step"]
    settings += ["eval_samples=4", "lr_scheduler_type=constant", "warmup_ratio=0"]
    train = ["train", "grpo", *settings, "--steps", "3", "--backend", "torch", "--out"]
    assert main([*train, "local"]) == 0
    assert main([*train, "ray", "executor=ray", "callbacks=on_ray:name_victim"]) == 1
    assert main(["resume", "ray"]) == 0
    local, ray = (
        [json.loads(line) for line in Path(run, "training_log.jsonl").read_text().splitlines()]
        for run in ("local", "ray")
    )
    for name in ("loss", "grad_norm", "reward_mean"):
        assert [x[name] for x in ray] == pytest.approx([x[name] for x in local], rel=1e-6)
    print("a killed run resumes to the same losses")


def preallocates(completions):
    return [float(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] != "false")] * len(completions)


def other_backends(folder):
    from tiny_models import grpo, sevens, token_ppo

    for backend, make in (("torch", token_ppo), ("jax", token_ppo), ("mlx", grpo)):
        rl, found = import_module(f"rlnn_{backend}"), []
        for executor in ("local", "ray"):
            settings = {"executor": executor, "learning_rate": 1e-4}
            rewards = [sevens, preallocates] if executor == "ray" else [sevens]
            with closing(make(rl, folder, settings, rewards=rewards)) as agent:
                records = [agent.step() for _ in range(2)]
                agent.save("saved")
                agent.load("saved")
            found.append([x[k] for x in records for k in ("loss", "grad_norm", "reward_mean")])
        assert found[1] == pytest.approx(found[0], rel=1e-4, abs=1e-6)
        print(f"{backend} agrees")


if __name__ == "__main__" and sys.argv[2:] == ["backends"]:
    other_backends(sys.argv[1])
elif __name__ == "__main__":
    meetings = [
        call(own, model=role, fn="meet", args={"folder": os.getcwd(), "own": own, "other": other})
        for role, own, other in (("fixed", "left", "right"), ("ema", "right", "left"))
    ]
    with RayExecutor([*toy_calls(), *meetings], {**MODELS, "fixed": MODELS["net"]}) as on_ray:
        toy_graphs(on_ray)
        only_loopback()
        deaths(on_ray)
    language_model(sys.argv[1])
