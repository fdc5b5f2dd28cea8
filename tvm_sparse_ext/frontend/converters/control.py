"""Constants, operators that pass values on, and assertions."""

import functools
from collections.abc import Callable

import numpy as np
from tvm import relax

from ...op.operands import expect
from ..context import Context
from ..library.shapes import fill
from ..registry import EVERY, converter
from ..string_values import as_spans, from_spans
from ..values import Guard, Value

_LONGEST_MESSAGE = 500
_LARGEST_STORED_FILL = 4096


@converter("Const", ignores=["dtype"], total=True)  # the value has its type
def const(c: Context, *, value: Callable[[], np.ndarray]) -> Value:
    array = value()
    if array.size > _LARGEST_STORED_FILL and not any(array.strides):
        shape, scalar = np.array(array.shape), np.array(array.flat[0], array.dtype)
        if array.dtype != object:
            return fill(c, Value.of_array(shape), Value.of_array(scalar))
        data, span = as_spans(c, Value.of_array(scalar))
        return from_spans(c, data, fill(c, Value.of_array(shape), span))
    c.folding.note_constant(array.nbytes * any(array.strides))
    return Value.of_array(array)


@converter(
    *("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "ReadVariableOp"),
    *("PlaceholderWithDefault", "NoOp", "ControlTrigger"),
    ignores=["dtype", "shape", "message"],  # they describe the value, or a missing gradient
    folds=True,
    total=True,
    strings=True,
    passes_on=True,
)
def identity(_c: Context, *values: Value) -> list[Value]:
    return list(values)


@converter("Switch", "RefSwitch", total=True, strings=True, passes_on=True)
def switch(_c: Context, value: Value, predicate: Value) -> list[Value]:
    expect(predicate.rank == 0 and predicate.dtype == "bool", "the predicate must be a bool scalar")
    return [value, value]


def _holds(c: Context, guard: Guard) -> Value:
    terms = [value if side else c.apply(relax.op.logical_not, value) for value, side in guard]
    return functools.reduce(functools.partial(c.apply, relax.op.logical_and), terms)


@converter("Merge", total=True, moves=EVERY)
def merge(c: Context, first: Value, *others: Value) -> Value:
    if all(other is first for other in others):
        return first
    [other] = others
    expect(bool(c.guard), "both inputs exist at once")
    return c.apply(relax.op.where, _holds(c, c.guard), first, other)


@converter("Assert", ignores=["summarize"], total=True, strings=True)
def assertion(c: Context, holds: Value, *data: Value) -> list[Value]:
    expect(holds.dtype == "bool", "the condition must be bool")
    texts = [x.elements.flat for x in data if x.dtype == "string" and x.elements is not None]
    text = " ".join(word.decode(errors="replace") for words in texts for word in words)
    message = f"assertion failed: {text[:_LONGEST_MESSAGE]!r}" if text else "assertion failed"
    # `if not p: assert p` is how TensorFlow spares the cost of a message.
    guard = tuple(term for term in c.guard if term != (holds, False))
    if guard:
        holds = c.apply(relax.op.logical_or, holds, c.apply(relax.op.logical_not, _holds(c, guard)))
    c.require_all(holds, message)
    return []
