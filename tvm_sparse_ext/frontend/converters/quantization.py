"""The steps that the TFLite reader puts around each quantised operator."""

from typing import Any

import numpy as np
from tvm import relax

from ..context import Context
from ..library.arithmetic import cast, compute, divide, select_v2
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
    def number(value: Any) -> Value:
        return c.scalar(value, "float32")

    scaled = divide(c, cast(c, x, DstT="float32"), number(scale))
    # TFLite rounds halves away from zero.
    half = select_v2(c, compute(c, "Less", scaled, number(0)), number(-0.5), number(0.5))
    rounded = c.apply(relax.op.trunc, compute(c, "AddV2", scaled, half))
    shifted = compute(c, "AddV2", rounded, number(zero_point))
    limits = np.iinfo(dtype)
    clipped = compute(
        c, "Minimum", compute(c, "Maximum", shifted, number(limits.min)), number(limits.max)
    )
    return cast(c, clipped, DstT=dtype)
