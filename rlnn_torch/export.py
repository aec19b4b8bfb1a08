"""Writing a policy as ONNX, or as a `torch.export` program."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rlnn_core.control.deployment import Deployment
from rlnn_core.errors import ArgumentValueError, require_extra
from rlnn_core.storage.files import replace_file, writing


class _Policy(torch.nn.Module):
    def __init__(self, policy: Deployment) -> None:
        super().__init__()
        self.networks, self._policy = torch.nn.ModuleDict(policy.modules), policy

    def forward(self, *inputs: torch.Tensor) -> object:
        return self._policy(*inputs)


def export_policy(policy: Deployment, path: Path) -> None:
    """The batch may be of any size."""
    if (kind := path.suffix.lower()) not in (".onnx", ".pt2"):
        raise ArgumentValueError(f"a policy is exported as a .onnx or a .pt2 file, got {path}")
    if kind == ".onnx":
        require_extra("onnx", "onnx", "onnxscript")
    module = _Policy(policy).eval()
    device = next(module.parameters()).device
    examples = tuple(torch.asarray(x, device=device) for x in policy.inputs.values())
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
    with _quietly(), torch.no_grad():
        program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)

        def write(partial: Path) -> None:
            if kind == ".pt2":
                with partial.open("wb") as file:
                    torch.export.save(program, file)
                return
            names = {"input_names": list(policy.inputs), "output_names": policy.outputs}
            model = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
            partial.write_bytes(model.model_proto.SerializeToString())  # type: ignore[union-attr]

        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, write)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own deprecations, and of torchvision's absence."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        log.setLevel(level)
