"""The scale and the cap that some models put on their last layer's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ModelError
from rlnn_core.language.protocols import HasLogitTransform

_TINY, _HUGE = 2.0**-20, 2.0**40
_PROBES = (_TINY, _HUGE, -_HUGE, 0.0, 0.5, -3.0, 20.0, -100.0)


@dataclass(frozen=True)
class LogitTransform:
    """An output z of the last layer becomes scale · z, and then cap · tanh(that / cap)."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: object) -> "LogitTransform":
        return cls(*model.logit_transform()) if isinstance(model, HasLogitTransform) else cls()

    @classmethod
    def measure(cls, finish: Callable[[HostArray], HostArray], vocabulary: int) -> "LogitTransform":
        """`finish` gives a model's logits, had its last layer given these float32 outputs.

        Families spell the two settings in many ways. And a cap barely shows in a few ordinary
        logits, least of all in bfloat16, so it is looked for with huge ones.
        """
        outputs = np.resize(np.array(_PROBES, np.float32), (1, 1, vocabulary))
        logits = np.asarray(finish(outputs), np.float64)
        if logits.shape == outputs.shape:
            scale, most = float(logits[0, 0, 0]) / _TINY, float(logits[0, 0, 1])
            cap = most if most < scale * _HUGE / 2 else None
            expected = scale * outputs if not cap else cap * np.tanh(scale * outputs / cap)
            if scale > 0 and np.allclose(logits, expected, rtol=1e-4, atol=0):
                return cls(1.0 if abs(scale - 1) < 1e-6 else scale, cap)
        raise ModelError(
            "this architecture does more to its logits than scale and cap them; wrap it in a "
            "LanguageModel of your own"
        )

    def apply(self, xp: Namespace, outputs: Array) -> Array:
        if self == LogitTransform():
            return outputs
        logits = self.scale * xp.astype(outputs, xp.result_type(outputs.dtype, xp.float32))
        return logits if self.cap is None else self.cap * xp.tanh(logits / self.cap)

    def options(self, temperature: float) -> dict[str, float | None]:
        """For `linear_log_probs`, where a scale is only another temperature."""
        cap = None if self.cap is None else self.cap / self.scale
        return {"temperature": temperature / self.scale, "logit_cap": cap}
