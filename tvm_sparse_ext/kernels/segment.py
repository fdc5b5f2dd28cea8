"""Reductions over the rows that share a segment id."""

from collections.abc import Callable

from tvm import te

from ..tir_utils import (
    Buffer,
    Dim,
    Expr,
    as_index,
    const,
    maximum,
    outside,
    product,
    select,
)
from . import scalar
from .dense import COMBINERS, identity, normalize
from .messages import index_message, segment_message, unsorted_message
from .primitives import Primitives, Reduction
from .stage import opaque

_MOST_SEGMENTS = 2**31 - 1


def segment_count(segment_ids: te.Tensor, node: str = "") -> te.Tensor:
    """The last of the sorted ids plus one, or 0 without any. A matrix gives its first column."""
    count = segment_ids.shape[0]

    def body(k: Primitives, ids: Buffer, size: Buffer) -> None:
        segments = k.cell(0)
        with k.if_(count > 0):
            last = as_index(k.read(ids, *[count - 1, 0][: len(ids.shape)]))
            k.require(~outside(last, _MOST_SEGMENTS), *segment_message(last, _MOST_SEGMENTS))
            segments.set(last + 1)
        k.write(size, 0, segments.get())

    return opaque("segment_count", [segment_ids], [([1], "int64")], body, node)[0]


def segment_reduce(
    data: te.Tensor,
    segment_ids: te.Tensor,
    segments: Dim,
    combiner: str,
    indices: te.Tensor | None = None,
    node: str = "",
) -> te.Tensor:
    """Combines `data[indices[i]]`, or `data[i]`, into row `segment_ids[i]`. The ids are sorted."""
    count, dtype = segment_ids.shape[0], str(data.dtype)
    rows, width = data.shape[0], product(data.shape[1:])
    working = scalar.working_dtype(dtype)

    def body(k: Primitives, data: Buffer, ids: Buffer, *rest: Buffer) -> None:
        source, out = k.flat(data, [rows, width]), k.flat(rest[-1], [segments, width])

        def segment(entry: Expr) -> Expr:
            return as_index(ids[entry])

        def row(entry: Expr) -> Expr:
            return entry if indices is None else as_index(rest[0][entry])

        def step(entry: Expr) -> tuple[Callable[[Expr, Expr], Expr], list[Expr]]:
            r, combine = k.let(row(entry)), COMBINERS[combiner]
            return lambda total, c: combine(total, source[r, c].astype(working)), [const(1)]

        def finish(current: Expr, entries: Expr) -> Callable[[Expr, Expr], None]:
            def store(total: Expr, column: Expr) -> None:
                result = normalize(total, combiner, maximum(entries, 1))
                empty = const(int(combiner == "prod"), working)
                k.store(out, [current, column], select(entries > 0, result, empty).astype(dtype))

            return store

        bad_id, unsorted, bad_row = k.find(
            count,
            lambda i: outside(segment(i), segments),
            lambda i: segment(i) < segment(maximum(i - 1, 0)),
            lambda i: outside(row(i), rows),
        )
        k.require(unsorted >= count, *unsorted_message(unsorted))
        with k.if_(bad_id < count):
            k.fail(*segment_message(k.read(ids, bad_id), segments))
        if indices is not None:
            with k.if_(bad_row < count):
                k.fail(*index_message(k.read(rest[0], bad_row), rows))
        reduction = Reduction(width, identity(combiner, working), step, finish)
        k.reduce_segments(count, segment, segments, reduction)

    inputs = [data, segment_ids] + ([] if indices is None else [indices])
    output = ([segments, *data.shape[1:]], dtype)
    return opaque(f"segment_{combiner}", inputs, [output], body, node)[0]
