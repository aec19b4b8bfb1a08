"""A graph over models that are one number each."""

import os
import time
from pathlib import Path

import numpy as np

from rlnn_core.dataflow import ModelCall, ModelInterfaceAbstraction, ModelName


class Number:
    def __init__(self, value=1.0):
        self.value, self.moves = value, []

    def weights(self):
        return {"value": np.array(self.value)}

    def set_weights(self, weights):
        self.value = float(weights["value"])

    def offload(self):
        self.moves.append("off")

    def onload(self):
        self.moves.append("on")

    def report(self):
        return self.value, self.moves

    def pid(self):
        return os.getpid()


def scale(model, batch, by=1):
    return {"y": [by * model.value * np.sum(x) for x in batch["x"]], "rows": len(batch["x"])}


def descend(model, batch):
    model.value -= 0.125 * np.mean(batch["scaled"])
    return {"pieces": len(batch.pieces), "rate": batch.context.get("rate", 0)}


def meet(model, batch, folder, own, other):
    """Returns only if the other call is running at the same time."""
    Path(folder, own).touch()
    deadline = time.monotonic() + 60
    while not Path(folder, other).exists():
        assert time.monotonic() < deadline, "the calls did not overlap"
        time.sleep(0.01)


def call(name, kind="inference", model="net", fn="scale", n_seqs=4, args=None, **fields):
    impl = ModelInterfaceAbstraction(f"toy_graph:{fn}", args or {})
    return ModelCall(name, n_seqs, kind, impl, model, **fields)


def scaling(name, source, result, **fields):
    remaps = {"input_key_remap": {source: "x"}, "output_key_remap": {"y": result}}
    return call(name, input_keys=[source], output_keys=[result], **remaps, **fields)


def training(**fields):
    return call(
        "train", "train_step", ModelName("net", 1), "descend", input_keys=["scaled"], **fields
    )


MODELS = {"net": Number, "ema": lambda: Number(5.0)}
DATA = {"tokens": [[1], [1, 1, 1], [2, 2], [0]]}
