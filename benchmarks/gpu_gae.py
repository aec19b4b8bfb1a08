"""`gae` on a GPU beside TorchRL and rlax, and beside one pass over its memory."""

from statistics import geometric_mean

import jax
import numpy as np
import torch
from gae_peers import with_rlax, with_torchrl
from timing import ratio
from workloads import GAMMA, LAM, SHAPES, agreeing_times, for_jax, for_torch, rollout

from rlnn_core import gae


def ours(rewards, values, next_values, ended, axis=-1):
    return gae(rewards, values, next_values, terminated=ended, gamma=GAMMA, lam=LAM, axis=axis)


def timed(shape):
    arrays = rollout(shape)
    tensors, placed, jitted = for_torch(*arrays), for_jax(*arrays), jax.jit(ours)
    first, out = [x.T.contiguous() for x in tensors], torch.empty_like(tensors[0])
    calls = {
        "Torch": lambda: ours(*tensors).advantages,
        "Time first": lambda: ours(*first, axis=0).advantages.T,
        "jit": lambda: jitted(*placed).advantages.block_until_ready(),
        "TorchRL": with_torchrl(*tensors),
        "rlax": with_rlax(*arrays),
    }
    limit = {"One pass": lambda: torch.addcmul(*tensors[:3], out=out)}
    return agreeing_times(calls, limit, rounds=7)


def main():
    results = {f"{rows} x {length}": timed((rows, length)) for rows, length in SHAPES}
    names, pairs = next(iter(results.values())), [("TorchRL", "Torch"), ("rlax", "jit")]
    titles = [*names, *(f"{own}, against {peer}" for peer, own in pairs)]
    print(f"| Shape | {' | '.join(titles)} |\n|{'---|' * (len(titles) + 1)}")
    for shape, times in results.items():
        cells = [f"{np.median(x) * 1e6:,.0f}" for x in times.values()]
        cells += [ratio(times[peer], times[own]) for peer, own in pairs]
        print(f"| {shape} | {' | '.join(cells)} |")
    means = (geometric_mean(np.median(x[a] / x[b]) for x in results.values()) for a, b in pairs)
    print(f"| Geometric mean |{' |' * len(names)} {' | '.join(f'{x:.1f}x' for x in means)} |")


if __name__ == "__main__":
    main()
