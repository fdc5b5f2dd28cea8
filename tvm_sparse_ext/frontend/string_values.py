"""Lets converters that only move elements take strings, as int64 spans of a vector of bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from .. import op
from ..errors import UnsupportedOpError
from ..ir.scalars import as_expr, static
from ..ir.spans import MOST_BYTES, span, span_parts
from ..runtime import strings
from .context import Context
from .registry import CONVERTERS
from .values import Value

_OBJECT_BYTES = 64  # about what Python takes for a string, beside its bytes


def as_spans(c: Context, value: Value) -> tuple[Value, Value]:
    """The bytes and the spans of a string tensor."""
    if value.parts is not None:
        return value.parts
    assert value.elements is not None
    return c.shared(("spans", value), lambda: constant_spans(value.elements))


def constant_spans(array: Any) -> tuple[Value, Value]:
    ends, data = strings.pack(array.ravel().tolist())
    if data.size > MOST_BYTES:
        raise UnsupportedOpError("with over 2 GiB of constant strings")
    lengths = np.diff(ends, prepend=0)
    spans = span(ends - lengths, lengths)
    return Value.of_array(data), Value.of_array(spans.reshape(array.shape))


def from_spans(c: Context, data: Value, spans: Value) -> Value:
    if data.is_constant and spans.is_constant:
        starts, lengths = span_parts(c.elements(spans).ravel())
        if spans.fits_on_host or c.folding.allows(int(lengths.sum()) + _OBJECT_BYTES * len(starts)):
            whole = c.elements(data).tobytes()
            bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            items = (whole[start:end] for start, end in bounds)
            return Value.of_array(np.fromiter(items, object).reshape(spans.shape))
    return Value("string", spans.shape, parts=(data, spans))


def together(c: Context, values: Sequence[Value]) -> tuple[Value, list[Value]]:
    """One vector of bytes, and the values with each string tensor replaced by spans of that."""
    parts = {value: as_spans(c, value) for value in values if value.dtype == "string"}
    every = list(dict.fromkeys(data for data, _ in parts.values()))
    sources = [data for data in every if static(data.size) != 0] or every[:1]
    offsets, size = {}, 0
    for data in sources:
        offsets[data], size = size, size + data.shape[0]
    whole = sources[0]
    if len(sources) > 1:
        c.require(as_expr(size) <= MOST_BYTES, ["the strings take over 2 GiB"])
        whole = c.shared(("bytes", *sources), lambda: _concatenate(c, sources))

    def shifted(data: Value, spans: Value) -> Value:
        offset = offsets.get(data, 0)
        if static(offset) == 0:
            return spans
        if spans.is_constant and isinstance(offset, int):
            return Value.of_array(np.asarray(c.elements(spans) + span(offset, 0)))
        return c.apply(relax.op.add, spans, Value.of_elements(span(offset, 0), "int64"))

    return whole, [shifted(*parts[value]) if value in parts else value for value in values]


def _concatenate(c: Context, vectors: list[Value]) -> Value:
    if arrays := c.to_copy(*vectors):
        return Value.of_array(np.concatenate(arrays))
    joined = c.apply(relax.op.concat, vectors, 0)
    return c.relabel(joined, [c.name_size(joined.shape[0])])


def on_spans(
    function: Callable[..., Any], c: Context, *operands: Value, **attributes: Any
) -> list[Value]:
    """Runs the current node's converter, which knows nothing of strings."""
    if (moves := CONVERTERS[c.op].moves) is None:
        raise UnsupportedOpError("on strings")
    holders = moves(attributes) if callable(moves) else moves
    data, numbers = together(c, operands)
    made = function(c, *numbers, **attributes)
    results = list(made) if isinstance(made, list) else [made]
    results[holders] = [from_spans(c, data, spans) for spans in results[holders]]
    return results


def joined(c: Context, value: Value) -> list[Value]:
    """A string tensor as it leaves a model: where each string ends, and the bytes."""
    return c.apply(op.join_strings, *as_spans(c, value))


def moved(c: Context, value: Value, move: Callable[[Value], Value]) -> Value:
    """`move(value)`, for a function that only moves elements, and a value that may be strings."""
    if value.dtype != "string":
        return move(value)
    data, spans = as_spans(c, value)
    return from_spans(c, data, move(spans))
