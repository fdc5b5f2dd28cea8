"""What converters of strings are built from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Expr, as_expr, product
from ...ir.spans import MOST_BYTES, span
from ...op.operands import expect
from ..context import Context
from ..string_values import as_spans, from_spans, moved
from ..values import Value
from .arithmetic import Term, with_number
from .ragged import Runs
from .shapes import flatten, iota


def string_lengths(c: Context, x: Value) -> Value:
    """The length of each string in bytes, as int64."""
    return with_number(c, "BitwiseAnd", as_spans(c, x)[1], 2**32 - 1)


def as_bytes(attribute: str) -> bytes:
    """Undoes what the reader has made of a string attribute."""
    return attribute.encode(errors="surrogateescape")


def constant_text(x: Value, what: str) -> bytes:
    if not x.is_constant:
        raise UnsupportedOpError(f"with {what} known only at run time")
    expect(x.dtype == "string" and x.size == 1, f"{what} must be one string")
    return np.asarray(x.elements).item()


class Strings:
    """A tensor of strings as kernels take it: its bytes, and a vector of spans."""

    def __init__(self, c: Context, x: Value) -> None:
        expect(x.dtype == "string", "the input must be strings")
        self.c, self.shape = c, x.shape
        self.data, spans = as_spans(c, x)
        self.spans = flatten(c, spans, spans.rank)

    @property
    def lengths(self) -> Term:
        return Term(self.c, self.spans).apply("BitwiseAnd", 2**32 - 1)

    def apply(self, builder: Callable[..., Expr], *operands: Any, **attributes: Any) -> Any:
        return self.c.apply(builder, self.data, self.spans, *operands, **attributes)

    def each(self, builder: Callable[..., Expr], *operands: Any, **attributes: Any) -> Value:
        """The result of an operator that gives a number for each string, in the tensor's shape."""
        return self.c.reshape(self.apply(builder, *operands, **attributes), self.shape)

    def rewritten(
        self, builder: Callable[..., Expr], room: Term, *operands: Any, **attributes: Any
    ) -> Value:
        """The result of an operator that writes a new string for each, in `room` bytes at most."""
        slots = byte_runs(self.c, room)
        data, spans = self.apply(builder, slots.splits, slots.total, *operands, **attributes)
        return from_spans(self.c, data, self.c.reshape(spans, self.shape))


def byte_runs(c: Context, lengths: Term) -> Runs:
    """Room for strings of these lengths, one after another."""
    runs = Runs(c, lengths.value)
    c.require(as_expr(runs.total) <= MOST_BYTES, ["the strings take over 2 GiB"])
    return runs


def laid_out(c: Context, x: Value, separator: bytes) -> tuple[Value, Value]:
    """The bytes of the strings, each with the separator behind it, and where each starts."""
    strings = Strings(c, x)
    slots = byte_runs(c, strings.lengths + len(separator))
    data, _ = strings.apply(op.text.lay_out, slots.splits, slots.total, separator=list(separator))
    return data, slots.splits


def join_runs(c: Context, x: Value, first: Value, end: Value, separator: bytes) -> Value:
    """For each pair of positions in a vector, the strings between them as one."""
    data, starts = laid_out(c, x, separator)
    begin, stop = (
        Term(c, c.apply(op.pick, starts, own, c.scalar(0, "int64"))) for own in (first, end)
    )
    lengths = (stop - begin - len(separator)).apply("Maximum", 0)
    return from_spans(c, data, (begin * span(1, 0) + lengths).value)


def join_last_axes(c: Context, x: Value, kept: int, separator: bytes) -> Value:
    """Joins the strings along all axes but the first `kept`."""
    shape, count = x.shape[:kept], c.name_size(product(x.shape[:kept]))
    length = c.simplify(product(x.shape[kept:]))
    first = Term(c, iota(c, count)) * length
    whole = join_runs(c, x, first.value, (first + length).value, separator)
    return moved(c, whole, lambda spans: c.reshape(spans, shape))


def decimal(c: Context, x: Value) -> Value:
    """Integers as strings. Strings stay as they are."""
    if x.dtype == "string":
        return x
    data, spans = c.apply(op.as_string, c.reshape(x, [c.name_size(x.size)]))
    return from_spans(c, data, c.reshape(spans, x.shape))


def equal_strings(c: Context, *pair: Value) -> Value:
    (data, spans), (other_data, other_spans) = (as_spans(c, value) for value in pair)
    shape = c.common_shape(spans.shape, other_spans.shape)
    spans, other_spans = (c.broadcast_to(x, shape) for x in (spans, other_spans))
    return c.apply(op.equal_strings, data, spans, other_data, other_spans)
