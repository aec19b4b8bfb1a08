"""Objects that users pickle, made through the public API alone.

At a release, `python tests/support/picklable.py FILE` writes them all for tests/released/.
"""

import dataclasses
import inspect
import pickle
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

import rlnn_core
from rlnn_core import dataflow


def _with_defaults(rl):
    """An instance of each class of settings and each block that needs no argument."""
    for name in rl.__all__:
        kind = getattr(rl, name)
        if inspect.isclass(kind) and dataclasses.is_dataclass(kind):
            needed = [
                x for x in inspect.signature(kind).parameters.values() if x.default is x.empty
            ]
            if not needed:
                yield name, kind()


def _records():
    for name in rlnn_core.__all__:
        kind = getattr(rlnn_core, name)
        if inspect.isclass(kind) and hasattr(kind, "_fields"):
            yield name, kind._make(range(len(kind._fields)))


def objects(backend):
    rl = import_module(f"rlnn_{backend}")
    made = {**dict(_with_defaults(rl)), "mlp": rl.mlp(3, 2, hidden=(4,))}
    made |= {"cnn": rl.cnn((8, 8, 1), 2, hidden=(4,), convolutions=[(2, 3, 2)])}
    made |= {"memory_norm": rl.memory_norm("rms", 4), "memory_attention": rl.memory_attention(1, 4)}
    made |= {"short_term_memory": rl.short_term_memory(1, 4, 2), "NStep": rl.NStep(3)}
    made |= {"EntropyTuner": rl.EntropyTuner(0.1)}
    made |= {"ActorCritic": rl.ActorCritic(rl.mlp(3, 2, hidden=()), rl.mlp(3, 1, hidden=()))}
    made |= {"QFunction": rl.QFunction(rl.mlp(3, 2, hidden=()))}
    if backend != "torch":
        return made
    interface = dataflow.ModelInterfaceAbstraction("score")
    return {
        **made,
        **dict(_records()),
        # Classes are pickled by name too, as in a config that holds one.
        "classes": [rl.GAE, rl.DataError, rl.PPO, rl.GRPO],
        "functions": [rl.gae, rl.checked, rl.preset, rlnn_core.load_backend],
        "TensorData": rl.TensorData([1.0, 2.0]),
        "MemoryReward": rl.MemoryReward(np.eye(3)),
        "RewardMode": rl.RewardMode.NEGATIVE,
        "preset": rl.preset("trl"),
        "error": rl.ShapeError("a message"),
        "ModelCall": dataflow.ModelCall(
            "a", 1, dataflow.ModelInterfaceType.INFERENCE, interface, "b"
        ),
        "PPO": rl.PPO("CartPole-v1", rl.PPOConfig(hidden=(4,), num_envs=1)),
    }


if __name__ == "__main__":
    pickles = {}
    for backend in ("torch", "jax", "mlx"):
        for name, made in objects(backend).items():
            try:
                pickle.loads(pickled := pickle.dumps(made))
            except Exception as error:
                print(f"{backend}'s {name} does not pickle: {error}")
            else:
                pickles[backend, name] = pickled
    Path(sys.argv[1]).write_bytes(pickle.dumps(pickles))
