"""What test_sharding.py runs on each rank, and also alone."""

import os
import sys
from importlib import import_module

import numpy as np
import pytest
from on_ranks import against_the_best, moments, one_row_with_signal
from post_training import DATA, learner
from tiny_models import grpo, token_ppo

from rlnn_core import EntropyFilterConfig, LoRAConfig
from rlnn_core.storage import checkpoint

# Rows of unequal length in small micro-batches, so that the ranks have unequal numbers of them.
SETTINGS = {"num_generations": 3, "batch_size": 3, "learning_rate": 1e-4, "max_new_tokens": 12}
SETTINGS |= {"micro_batch_tokens": 40, "kl_coeff": 0.1, "max_grad_norm": 0.5, "eval_samples": 3}


def main_learner(rl, folder, shard):
    own = {**SETTINGS, "shard": shard, "activation_checkpointing": True}
    return grpo(rl, folder, own, rewards=[against_the_best])


def results(rl, folder, shard):
    found = {}

    def note(name, agent, *records):
        found.update({f"{name}.{k}": x for k, x in moments(agent).items()})
        own = ("loss", "grad_norm", "reward_mean", "completion_length", "kl", "accuracy")
        found[f"{name}_metrics"] = [x.get(k, 0.0) for x in records for k in own]

    agent, settings = main_learner(rl, folder, shard), {**SETTINGS, "shard": shard}
    note("grpo", agent, agent.step(), {"loss": agent.evaluate()}, agent.step())
    found |= {f"weights.{name}": x for name, x in agent.weights().items()}
    adapted = {"lora": LoRAConfig(rank=3), "entropy_filter": EntropyFilterConfig(True, 0.5)}
    lora = grpo(rl, folder, settings | adapted)
    note("lora", lora, lora.step(), lora.step())
    single = {"batch_size": 1, "num_generations": 1, "max_new_tokens": 1, "kl_coeff": 0.0}
    estimator = rl.GroupAdvantage(singleton="reward")
    lone = grpo(rl, folder, settings | single, rewards=[one_row_with_signal], estimator=estimator)
    note("lone", lone, lone.step())
    with_critic = token_ppo(rl, folder, settings)
    note("token_ppo", with_critic, with_critic.step())
    exporting = {"grpo": agent, "lora": lora}
    for kind in DATA:
        own = {"batch_size": 3, "shard": shard, "micro_batch_tokens": 40, "learning_rate": 1e-4}
        own |= {"teacher_name": folder, "divergence": "jsd"} if kind == "Distill" else {}
        exporting[kind] = stage = learner(rl, kind, folder, own)
        stage._actor.set_weights({k: x * np.float32(0.9) for k, x in stage.weights().items()})
        note(kind, stage, {"loss": stage.evaluate()}, stage.step())
    return found, exporting


def held_share(agent):
    """Of the bytes of its weights and moments."""
    trainable = agent.executor._workers[agent.executor._primary["actor"]].model.replica.trainable
    slots = [*trainable.runtime.slots(agent.model).values(), *trainable.optimizer.slots().values()]
    if agent.engine.name == "torch":
        held = [x.tensor.to_local().untyped_storage().nbytes() for x in slots]
    else:
        held = [x.get().addressable_shards[0].data.nbytes for x in slots]
    return sum(held) / sum(4 * np.prod(x.shape) for x in slots)


def compare(rl, folder):
    found, exporting = results(rl, folder, True)
    agent = exporting["grpo"]
    assert agent.runtime.ranks.size == 2
    for name in ("grpo", "lora", "RewardModel"):
        exporting[name].export(f"exported/{name}")
    exporting["lora"].export("exported/adapter", adapter=True)
    narrow = learner(rl, "DPO", folder, {"shard": True, "dtype": "bfloat16"})
    assert narrow.step()["margin"] == pytest.approx(0, abs=1e-6)
    agent.save("saved")
    again = main_learner(rl, folder, True)
    again.load("saved")
    assert again.step()["grad_norm"] == agent.step()["grad_norm"]
    np.savez(f"rank{agent.runtime.ranks.rank}.npz", held=held_share(agent), **found)


def die_in_a_save(rl, folder):
    agent = main_learner(rl, folder, True).learn(1)
    agent.save("saved")
    agent.step()
    checkpoint.FILE_BYTES, write, written = 20_000, checkpoint.write_tensors, []

    def write_a_few(path, arrays):
        if len(written) == 3 and agent.runtime.ranks.rank == 1:
            os.kill(os.getpid(), 9)
        written.append(write(path, arrays))

    checkpoint.write_tensors = write_a_few
    with pytest.raises(rl.WorkerError, match="another rank has died"):
        agent.save("saved")
    os._exit(3)  # JAX would wait 100 s for the other's heartbeat.


if __name__ == "__main__":
    backend, work, folder = sys.argv[1:]
    rl = import_module(f"rlnn_{backend}")
    rl.ENGINE.tune_for_tiny_arrays()
    globals()[work](rl, folder)
