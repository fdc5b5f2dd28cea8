"""Quantisation: TensorFlow's operators, and the steps around each quantised one of TFLite."""

from typing import Any

import numpy as np

from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast, compute
from ..registry import converter
from ..values import Value


@converter("TFLiteDequantize")
def dequantize(c: Context, x: Value, *, scale: Any, zero_point: Any) -> Value:
    if x.is_constant and x.elements is not None:
        centred = x.elements.astype("float32") - np.float32(zero_point)
        return Value.of_array(np.asarray(centred * np.float32(scale)))
    centred = compute(c, "Sub", cast(c, x, DstT="float32"), c.scalar(zero_point, "float32"))
    return compute(c, "Mul", centred, c.scalar(scale, "float32"))


@converter("TFLiteQuantize")
def quantize(c: Context, x: Value, *, scale: Any, zero_point: Any, dtype: str) -> Value:
    limits, scaled = np.iinfo(dtype), Term(c, x).cast("float32") / scale
    return (scaled.round() + zero_point).clip(limits.min, limits.max).cast(dtype).value


def _along(c: Context, x: Value, axis: int, *bounds: Value) -> list[Term]:
    """The bounds as scalars for an axis of -1, else shaped to broadcast along that axis of `x`."""
    if axis == -1:
        return [Term(c, c.reshape(c.with_shape(b, [1] * b.rank, "each bound"), [])) for b in bounds]
    size, ones = x.shape[c.axis(axis, x.rank)], [1] * (x.rank - 1 - axis)
    return [
        Term(c, c.reshape(c.with_shape(b, [size], "each bound"), [size, *ones])) for b in bounds
    ]


@converter("Dequantize")
def dequantize_range(
    c: Context,
    x: Value,
    *bounds: Value,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: str = "float32",
) -> Value:
    (low, high), limits = _along(c, x, axis, *bounds), np.iinfo(x.dtype)
    numbers, step = Term(c, x).cast("float32"), (high - low) / (limits.max - limits.min)
    if mode == "SCALED":
        step = high / limits.max
        if limits.min:
            step = step.apply("Maximum", low / (limits.min + int(narrow_range)))
        real = numbers * step
    elif mode == "MIN_FIRST":
        first = low.where(step.apply("Equal", 0), (low / step).round() * step)
        real = numbers * step + (first - step * limits.min)
    else:
        real = (numbers - limits.min) * step + low
    return real.cast(dtype).value


@converter(
    "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"
)
def fake_quantize(
    c: Context,
    x: Value,
    *bounds: Value,
    min: float = -6,
    max: float = 6,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> Value:
    """Rounds `x` to the steps of a range, which is first nudged so that zero is one of them."""
    expect(2 <= num_bits <= 16 and min < max, "there must be 2 to 16 bits, and a range")
    bounds = bounds or (c.scalar(min, "float32"), c.scalar(max, "float32"))
    low, high = _along(c, x, x.rank - 1 if c.op.endswith("Channel") else -1, *bounds)
    first, last = int(narrow_range), 2**num_bits - 1
    step = (high - low) / (last - first)
    per_unit = Term(c, c.scalar(last - first, "float32")) / (high - low)
    zero = (-(low / step) + first).clip(first, last).round()
    lowest, highest = (-zero + first) * step, (-zero + last) * step
    offset = (-lowest * per_unit + 0.5).apply("Floor")
    steps = ((Term(c, x).clip(lowest, highest) - lowest) * per_unit - offset + 0.5).apply("Floor")
    return (steps * step).where(low.apply("NotEqual", 0) | high.apply("NotEqual", 0), 0).value
