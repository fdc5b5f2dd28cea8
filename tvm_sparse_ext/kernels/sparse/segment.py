"""Reductions over the rows that share a segment id."""

from collections.abc import Callable

import ml_dtypes
from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    as_index,
    const,
    maximum,
    outside,
    product,
    select,
)
from ..dense.arithmetic import COMBINERS, SUMS, identity, normalize
from ..language import scalar
from ..language.messages import index_message, segment_message, unsorted_message
from ..language.primitives import Primitives, Reduction
from ..language.stage import opaque

_MOST_SEGMENTS = 2**31 - 1


def segment_count(segment_ids: te.Tensor, node: str = "") -> te.Tensor:
    """The last of the sorted ids plus one, or 0 without any. A matrix gives its first column."""
    count = segment_ids.shape[0]

    def body(k: Primitives, ids: Buffer, size: Buffer) -> None:
        segments = k.cell(0)
        with k.if_(count > 0):
            place = [count - 1] if len(ids.shape) == 1 else [count - 1, 0]
            last = as_index(k.read(ids, *place))
            k.require(~outside(last, _MOST_SEGMENTS), *segment_message(last, _MOST_SEGMENTS))
            segments.set(last + 1)
        k.write(size, 0, segments.get())

    return opaque("segment_count", [segment_ids], [([1], "int64")], body, node)[0]


def initial_value(combiner: str, dtype: str, order: str) -> Expr:
    """What a segment's accumulator starts from. For TensorFlow's unsorted maximum and minimum, that
    is a finite end of the type."""
    if order == "any" and combiner in ("max", "min") and dtype == "bfloat16":
        largest = float(ml_dtypes.finfo(dtype).max)  # TVM's is that of float32
        return const(-largest if combiner == "max" else largest, "float32")
    if order == "any" and combiner in ("max", "min"):
        end = tirx.min_value(dtype) if combiner == "max" else tirx.max_value(dtype)
        return end.astype(scalar.working_dtype(dtype))
    return identity(combiner, scalar.working_dtype(dtype))


def empty_value(combiner: str, dtype: str, order: str) -> Expr:
    """The result for a segment with no entries."""
    if order == "any":
        return initial_value(combiner, dtype, order)
    return const(int(combiner == "prod"), scalar.working_dtype(dtype))


def segment_reduce(
    data: te.Tensor,
    segment_ids: te.Tensor,
    segments: Dim,
    combiner: str,
    indices: te.Tensor | None = None,
    order: str = "sorted",
    node: str = "",
) -> te.Tensor:
    """Combines `data[indices[i]]`, or `data[i]`, into row `segment_ids[i]`."""
    count, dtype = segment_ids.shape[0], str(data.dtype)
    rows, width = data.shape[0], product(data.shape[1:])
    working, empty = scalar.working_dtype(dtype), empty_value(combiner, dtype, order)
    initial = initial_value(combiner, dtype, order)
    counts = combiner in ("mean", "sqrtn") or empty.value != initial.value

    def body(k: Primitives, data: Buffer, ids: Buffer, *rest: Buffer) -> None:
        source, out = k.flat(data, [rows, width]), k.flat(rest[-1], [segments, width])

        def segment(entry: Expr) -> Expr:
            return as_index(ids[entry])

        def row(entry: Expr) -> Expr:
            return entry if indices is None else as_index(rest[0][entry])

        def step(entry: Expr) -> tuple[Callable[[Expr, Expr], Expr], list[Expr]]:
            r, combine = k.let(row(entry)), COMBINERS[combiner]
            addends = [const(1)] if counts else []
            return lambda total, c: combine(total, source[r, c].astype(working)), addends

        def finish(current: Expr, entries: Expr = None) -> Callable[[Expr, Expr], None]:
            def store(total: Expr, column: Expr) -> None:
                if counts:
                    total = select(
                        entries > 0, normalize(total, combiner, maximum(entries, 1)), empty
                    )
                k.store(out, [current, column], total.astype(dtype))

            return store

        def is_bad(entry: Expr) -> Expr:
            if order == "any":  # TensorFlow checks nothing when the rows are empty
                return all_of(segment(entry) >= segments, as_expr(width) > 0)
            return outside(segment(entry), segments)

        bad_id, unsorted, bad_row = k.find(
            count,
            is_bad,
            lambda i: any_of(segment(i) < segment(maximum(i - 1, 0)), segment(i) < 0),
            lambda i: outside(row(i), rows),
        )
        with k.if_(bad_id < count):
            k.fail(*segment_message(k.read(ids, bad_id), segments))
        if indices is not None:
            with k.if_(bad_row < count):
                k.fail(*index_message(k.read(rest[0], bad_row), rows))
        tallies = ["int64"] if counts else []
        reduction = Reduction(width, initial, step, finish, tallies, combiner in SUMS)
        if order == "sorted":
            k.require(unsorted >= count, *unsorted_message(unsorted))
            k.reduce_segments(count, segment, segments, reduction)
            return
        with k.if_(as_expr(width) > 0):
            with k.if_(unsorted >= count):
                k.reduce_segments(count, segment, segments, reduction)
            with k.else_():
                k.reduce_unsorted(count, segment, segments, reduction)

    inputs = [data, segment_ids] + ([] if indices is None else [indices])
    output = ([segments, *data.shape[1:]], dtype)
    return opaque(f"segment_{combiner}", inputs, [output], body, node)[0]
