"""`gae` beside rlox, rlax, TorchRL and a loop in MLX, and beside one pass over its memory."""

from statistics import geometric_mean

import jax
import mlx.core as mx
import numpy as np
import rlox
import torch
from gae_peers import with_rlax, with_torchrl
from timing import ratio
from workloads import GAMMA, LAM, SHAPES, agreeing_times, for_jax, for_torch, rollout

from rlnn_core import TensorData, gae


def ours(rewards, values, next_values, ended):
    return gae(rewards, values, next_values, terminated=ended, gamma=GAMMA, lam=LAM).advantages


def looped(rewards, values, next_values, ended):
    going, later, columns = 1 - ended.astype(mx.float32), 0.0, []
    errors = rewards + GAMMA * going * next_values - values
    for t in reversed(range(rewards.shape[1])):
        columns.append(later := errors[:, t] + GAMMA * LAM * going[:, t] * later)
    return mx.stack(columns[::-1], axis=1)


def evaluated(x):
    mx.eval(x)
    return x


def timed(shape):
    """Each library's inputs are already in the form that it likes."""
    rewards, values, next_values, ended = arrays = rollout(shape)
    tensors, placed, in_mlx = for_torch(*arrays), for_jax(*arrays), list(map(mx.array, arrays))
    hosted, jitted = list(map(TensorData.from_native, arrays)), jax.jit(ours)
    flat = [rewards.ravel(), values.ravel(), ended.astype("f").ravel(), next_values[:, -1].copy()]
    calls = {
        "Torch": lambda: ours(*tensors),
        "TensorData": lambda: ours(*hosted),
        "jit": lambda: jitted(*placed).block_until_ready(),
        "MLX": lambda: evaluated(ours(*in_mlx)),
        "rlox": lambda: rlox.compute_gae_batched_f32(*flat, shape[1], GAMMA, LAM)[0],
        "rlax": with_rlax(*arrays),
    }
    out = torch.empty_like(tensors[0])
    times = agreeing_times(calls, {"One pass": lambda: torch.addcmul(*tensors[:3], out=out)})
    # Apart, since they are slow enough to need fewer rounds, and leave the caches cold.
    slow = {
        "TorchRL": with_torchrl(*tensors),
        "MLX loop": lambda: evaluated(looped(*in_mlx)),
    }
    return times, agreeing_times({name: calls[name] for name in ("Torch", "MLX")} | slow, rounds=2)


def main():
    results = {f"{rows} x {length}": timed((rows, length)) for rows, length in SHAPES}
    times, slow = next(iter(results.values()))
    print(f"| Shape | {' | '.join(slow | times)} |\n|{'---|' * (len(slow | times) + 1)}")
    for shape, (times, slow) in results.items():
        cells = (f"{np.median(x) * 1e6:,.0f}" for x in (slow | times).values())
        print(f"| {shape} | {' | '.join(cells)} |")
    titles = [
        "Torch",
        "TensorData",
        "`jit`, against rlax",
        "MLX, against its loop",
        "Torch, against TorchRL",
    ]
    print(f"\n| Shape | {' | '.join(titles)} |\n|{'---|' * 6}")
    medians = []
    for shape, (times, slow) in results.items():
        best = min(times["rlox"], times["rlax"], key=np.median)
        pairs = [(best, times["Torch"]), (best, times["TensorData"]), (times["rlax"], times["jit"])]
        pairs += [(slow["MLX loop"], slow["MLX"]), (slow["TorchRL"], slow["Torch"])]
        print(f"| {shape} | {' | '.join(ratio(*pair) for pair in pairs)} |")
        medians.append([np.median(peer / own) for peer, own in pairs])
    means = (f"{geometric_mean(column):,.2f}x" for column in zip(*medians, strict=True))
    print(f"| Geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
