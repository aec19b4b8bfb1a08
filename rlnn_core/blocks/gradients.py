"""One way to take a loss's gradient on every backend."""

from __future__ import annotations

from collections.abc import Callable

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import run_on
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentTypeError, ShapeError
from rlnn_core.records import Loss


class Gradients:
    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine

    def value_and_grad(
        self, loss: Callable[..., Loss[A] | A], x: A, /, *rest: object, **options: object
    ) -> tuple[Loss[A], A]:
        """`loss(x, *rest, **options)` and its gradient for `x`, computed on this backend.

        `loss` returns a `Loss` or a scalar. Given `TensorData` it is called with native arrays,
        and the results come back as `TensorData`.
        """

        def differentiate(
            x: Array, rest: tuple[object, ...], options: dict[str, object]
        ) -> tuple[Loss[Array], Array]:
            Call(x=x).require_float("x")
            (value, metrics), gradient = self.engine.value_and_grad(
                lambda x: _scalar_and_metrics(loss(x, *rest, **options)), x
            )
            return Loss(value, metrics), gradient

        return run_on(self.engine, differentiate, {"x": x, "rest": rest, "options": options})


def _scalar_and_metrics(result: object) -> tuple[Array, dict[str, Array]]:
    value, metrics = result if isinstance(result, Loss) else (result, {})
    if not checks.has_shape(value):
        raise ArgumentTypeError(f"loss must return a Loss or an array, got {type(value).__name__}")
    if len(value.shape) != 0:
        raise ShapeError(f"loss must return a scalar, got shape {tuple(value.shape)}; reduce it")
    return value, metrics
