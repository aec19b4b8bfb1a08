"""Manners with arrays: dtypes, devices, memory layout, TensorData and bad shapes."""

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw, arrays_of, floats_of
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_outputs
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_core import BaseEngine, TensorData

_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


def _halves(engine: BaseEngine) -> list[str]:
    return [name for name in ("bfloat16", "float16") if hasattr(engine.xp, name)]


def _no_halves(engine: BaseEngine) -> str | None:
    return None if _halves(engine) else "the engine has no half precision"


def _no_float64(engine: BaseEngine) -> str | None:
    try:
        kept = engine.to_numpy(engine.from_numpy(np.ones(1))).dtype == np.float64
    except Exception:  # It may refuse float64 outright. Broken conversions have their own check.
        kept = False
    return None if kept else "the engine has no float64 as it is set up"


def _expect_dtypes(subject: Subject, case: Case, dtype: str, wanted: str) -> None:
    engine, arguments = subject.engine, subject.native(case, dtype)
    device = getattr(arguments[next(iter(arrays_of(case)))], "device", None)
    outputs = subject.attempt(case, lambda: subject.call(arguments))
    expected = subject.spec.expected(case)
    for name, output, oracle in zip(subject.spec.outputs, outputs, expected, strict=True):
        if not engine.owns(output):
            raise Violation(f"{name} is not a native array", case, type(output).__name__)
        if getattr(output, "device", device) != device:
            raise Violation(f"{name} left its input's device", case, output.device, device)
        kind = {"f": "float", "i": "integer", "b": "bool"}[oracle.dtype.kind]
        if engine.kind(output) != kind:
            raise Violation(f"{name} has the wrong kind of dtype", case, output.dtype, kind)
        if kind == "float" and output.dtype != getattr(engine.xp, wanted):
            raise Violation(f"{name} has the wrong dtype for {dtype}", case, output.dtype, wanted)
    expect_outputs(subject, case, subject.read(outputs), expected, dtype=dtype, how=f" in {dtype}")


@promise(share=0.2, foreign="advised")
def dtype_and_device_are_kept(subject: Subject, draw: Draw) -> None:
    """float32 arrays give native float32 arrays on their own device."""
    _expect_dtypes(subject, subject.draw(draw, (3, 3)), "float32", "float32")


@promise(share=0.2, real=0.2, when=lambda spec: spec.floats, foreign="advised", lacks=_no_halves)
def half_precision_is_widened(subject: Subject, draw: Draw) -> None:
    """bfloat16 and float16 are computed in float32, and match the oracle on those same inputs."""
    case = subject.draw(draw) if draw.real else subject.draw(draw, (3, 3))
    dtype = draw.choice(*_halves(subject.engine))
    for name, x in floats_of(case).items():
        fitting = np.where(np.isinf(x), x, np.clip(x, -_LARGEST_FLOAT16, _LARGEST_FLOAT16))
        case[name] = subject.read([subject.array(fitting, dtype)])[0].astype(float)
    _expect_dtypes(subject, case, dtype, "float32")


@promise(
    share=0.2,
    when=lambda spec: spec.floats and "state" not in spec.traits,
    foreign="advised",
    lacks=_no_float64,
)
def float64_is_kept(subject: Subject, draw: Draw) -> None:
    """float64 stays float64, with its accuracy."""
    _expect_dtypes(subject, subject.draw(draw, (3, 3)), "float64", "float64")


@promise(
    share=0.2,
    when=lambda spec: spec.traits & {"mask", "action_mask", "episodes"},
    foreign="advised",
)
def flags_may_be_numbers(subject: Subject, draw: Draw) -> None:
    """Masks and flags may be 0/1 integers or floats as well as bools."""
    case, dtype = subject.draw(draw, (3, 3)), draw.choice(float, int)
    numbers: Case = {k: x.astype(dtype) for k, x in arrays_of(case).items() if x.dtype == bool}
    shown = {**case, **numbers}
    expect_outputs(subject, case, subject.run(shown), subject.run(case), shown=shown)


@promise(share=0.2, any_formula=True)
def inputs_are_left_unchanged(subject: Subject, draw: Draw) -> None:
    """No input is written to."""
    case = subject.draw(draw, (3, 3))
    arguments = subject.native(case)
    before = {name: subject.read([arguments[name]])[0] for name in arrays_of(case)}
    subject.read(subject.attempt(case, lambda: subject.call(arguments)))
    for name, original in before.items():
        (after,) = subject.read([arguments[name]])
        if not np.array_equal(after, original, equal_nan=True):
            raise Violation(f"{name} was changed in place", case, after, original)


@promise(share=0.5, any_formula=True)
def memory_layout_changes_nothing(subject: Subject, draw: Draw) -> None:
    """Transposed and strided views give what contiguous arrays give."""
    case, xp = subject.draw(draw, (3, 3)), subject.engine.xp
    views = subject.native(case)
    for name, x in arrays_of(case).items():
        if x.ndim > 1 and draw.choice(True, False):
            backwards = tuple(reversed(range(x.ndim)))
            views[name] = xp.permute_dims(subject.array(x.T.copy()), backwards)
        elif x.ndim > 0:
            views[name] = subject.array(np.repeat(x, 2, axis=-1))[..., ::2]
    got = subject.read(subject.attempt(case, lambda: subject.call(views)))
    expect_outputs(subject, case, got, subject.run(case), how=" for non-contiguous inputs")


@promise(share=0.25, foreign="never")
def tensor_data_in_and_out(subject: Subject, draw: Draw) -> None:
    """TensorData gives TensorData, with the oracle's values."""
    case = subject.draw(draw, (3, 3))
    hosted = {**case, **{name: TensorData(x) for name, x in arrays_of(case).items()}}
    outputs = subject.attempt(case, lambda: subject.call(hosted))
    for name, output in zip(subject.spec.outputs, outputs, strict=True):
        if not isinstance(output, TensorData):
            raise Violation(f"{name} is not TensorData", case, type(output).__name__)
    expect_outputs(subject, case, subject.read(outputs), how=" for TensorData")


@promise(
    share=0.1,
    shrinks=False,
    when=lambda spec: (
        not spec.traits & {"state", "parts"}
        and any(len(arrays_of(case)) > 1 for case in spec.samples)
    ),
    any_formula=True,
    foreign="advised",
)
def mismatched_shapes_are_refused(subject: Subject, draw: Draw) -> None:
    """An array that would merely broadcast, such as [B, 1] against [B, T], raises an error."""
    case = subject.draw(draw, (3, 3))
    for name, x in list(arrays_of(case).items())[1:]:
        for bent in (x[..., None], x[:1])[: 1 if name in subject.spec.layers else 2]:
            arguments = subject.native({**case, name: bent})
            try:
                outputs = subject.read(subject.call(arguments))
            except Exception:
                continue
            what = f"{name} of shape {bent.shape} was accepted in place of {x.shape}"
            raise Violation(what, {**case, name: bent}, outputs[0], "an error")
