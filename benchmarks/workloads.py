"""What the benchmarks of single functions share: their device, their inputs and their table."""

import numpy as np
import torch
from commands import DEVICE
from timing import interleaved, ratio

ON_CPU = DEVICE == "cpu"
SHAPES = [(1, 32768), (8, 128), (64, 2048), (4096, 32), (256, 8192)]
GAMMA, LAM = 0.99, 0.95


def for_torch(*arrays):
    return [torch.from_numpy(x).to(DEVICE) for x in arrays]


def for_jax(*arrays):
    import jax  # verl's environment lacks it.

    return jax.device_put(arrays, jax.devices("cpu" if ON_CPU else "gpu")[0])


def rollout(shape):
    """Rewards, values, next values and ends, with 1% of steps ending an episode."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((shape[0], shape[1] + 1), "f")
    rewards, ended = rng.standard_normal(shape, "f"), rng.random(shape) < 0.01
    return rewards, values[:, :-1].copy(), values[:, 1:].copy(), ended


def right_padded(shape):
    """Rows of between half and all of the length."""
    lengths = np.random.default_rng(1).integers(shape[1] // 2, shape[1] + 1, shape[0])
    return np.arange(shape[1]) < lengths[:, None]


def agreeing_times(calls, limits=None, atol=1e-3, rounds=15):
    """Each call's seconds in each round, once all give one answer. `limits` need not agree."""
    answers = {name: call() for name, call in calls.items()}
    answers = {k: np.ravel(x.cpu() if torch.is_tensor(x) else x) for k, x in answers.items()}
    for name, answer in answers.items():
        np.testing.assert_allclose(answer, next(iter(answers.values())), atol=atol, err_msg=name)
    calls = {**calls, **(limits or {})}
    return interleaved(
        calls if ON_CPU else {name: _waiting(x) for name, x in calls.items()}, rounds
    )


def _waiting(call):
    return lambda: (call(), torch.cuda.synchronize())


def compared(workload, ours, peers):
    """Prints one row against the fastest of `peers`, and returns the median ratio."""
    name = min(peers, key=lambda name: np.median(peers[name]))
    cells = [f"{np.median(x) * 1e6:,.0f}" for x in (ours, peers[name])]
    print(
        f"| {workload} | {cells[0]} | {name} | {cells[1]} | {ratio(peers[name], ours)} |",
        flush=True,
    )
    return float(np.median(peers[name] / ours))


def header():
    print("| Workload | rlnn, µs | Against | Its µs | Speed-up |\n|---|---|---|---|---|")
