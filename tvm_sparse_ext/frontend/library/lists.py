"""Reads and writes lists of tensors. See `TensorList` for how they are held."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from tvm import relax

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, all_of, as_expr, maximum, minimum, product, static
from ...ir.spans import MOST_BYTES, span
from ...op.operands import expect
from ..context import Context
from ..string_values import as_spans, from_spans, joined, moved
from ..values import Kind, TensorList, Value
from .arithmetic import choose, compute, with_number
from .indexing import gather
from .ragged import Rows, rows_of_lengths
from .reductions import reduce
from .shapes import column, flatten, iota, pack, vector, window

Declared = tuple[Dim | None, ...] | None


def zeros(c: Context, shape: Sequence[Dim], dtype: str) -> Value:
    """Zeros, or empty strings."""
    zero = Value.of_array(np.array(b"", object) if dtype == "string" else np.zeros((), dtype))
    return moved(c, zero, lambda x: c.broadcast_to(x, shape))


def declared_shape(c: Context, shape: Value) -> Declared:
    """An `element_shape` operand: -1 for any rank, or sizes with -1 for those that are open."""
    if shape.rank == 0:
        return None
    return tuple(c.name_size(n) if c.proves(as_expr(n) >= 0) else None for n in c.sizes(shape))


def merged(first: Declared, second: Declared) -> Declared:
    if first is None or second is None:
        return second if first is None else first
    expect(len(first) == len(second), "the shapes of the items differ in rank")
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def _is_whole(shape: Declared) -> bool:
    return shape is not None and all(size is not None for size in shape)


def new_list(c: Context, dtype: str, length: Dim, declared: Declared) -> TensorList:
    made = TensorList("variant", (), length=length, item_dtype=dtype, declared=declared)
    if declared is not None and _is_whole(declared):
        made.items = zeros(c, [0, *declared], dtype)
    return made


def list_of(c: Context, rows: Value, declared: Declared = None) -> TensorList:
    expect(rows.rank > 0, "a list cannot be made of a scalar")
    rows = fitted(c, rows, declared)
    return TensorList(
        "variant", (), length=rows.shape[0], item_dtype=rows.dtype, declared=declared, items=rows
    )


def fitted(c: Context, rows: Value, declared: Declared) -> Value:
    """Stacked items, checked to have the declared shape."""
    shape = merged(declared, rows.shape[1:]) or ()
    return moved(c, rows, lambda x: c.with_shape(x, [rows.shape[0], *shape], "the items"))


def _written(c: Context, old: Value, begin: Dim, *part: Value) -> Value:
    """`old` with the rows of a part from `begin` on. Without one, it is padded to that length."""
    end = c.simplify(begin + sum(x.shape[0] for x in part))
    if not part and c.same(end, old.shape[0]):
        return old
    if part and static(old.shape[0]) == static(begin) == 0:
        return part[0]
    if old.dtype != "string":
        rows = c.name_size(maximum(old.shape[0], end))
        return c.apply(op.write_rows, old, rows, begin, *part)
    data, spans = as_spans(c, old)
    if not part:
        return from_spans(c, data, _written(c, spans, begin))
    ends, own = joined(c, part[0])
    c.require(as_expr(data.size) + own.size <= MOST_BYTES, ["the strings take over 2 GiB"])
    offset = Value.of_elements(span(data.size, 0), "int64")
    added = c.apply(relax.op.add, c.apply(op.string_spans, own, ends), offset)
    return from_spans(c, _written(c, data, data.size, own), _written(c, spans, begin, added))


def _locations(c: Context, start: Dim, count: Dim, shape: Sequence[Dim]) -> Value:
    """The rows of `TensorList.items` for items of one shape that follow each other in a heap."""
    steps = vector([c.simplify(product(shape)), *[0] * len(shape)])
    offsets = compute(c, "Mul", c.reshape(iota(c, count), [count, 1]), steps)
    return compute(c, "AddV2", offsets, vector([start + 1, *shape]))


def on_heap(c: Context, x: TensorList, rank: int) -> TensorList:
    """The list in the form that holds items of any shape."""
    if x.heap is not None:
        return x
    items = x.items or zeros(c, [0] * (rank + 1), x.item_dtype)
    heap = moved(c, items, lambda rows: flatten(c, rows, rows.rank))
    return dataclasses.replace(
        x, items=_locations(c, 0, items.shape[0], items.shape[1:]), heap=heap
    )


def item_rank(x: TensorList) -> int | None:
    if x.items is None:
        return None
    return x.items.rank - 1 if x.heap is None else int(x.items.shape[1]) - 1


def write(c: Context, x: TensorList, begin: Dim, rows: Value) -> TensorList:
    """Sets the items from `begin` on, which must not be negative. The length stays as it is."""
    if x.item_dtype == "variant" and rows.kind is not Kind.LIST:  # the rows of a ragged tensor
        x = dataclasses.replace(x, item_dtype=rows.dtype, declared=None)
    expect(rows.dtype == x.item_dtype, f"the items must be {x.item_dtype}")
    rows = fitted(c, rows, x.declared)
    count, *shape = rows.shape
    if item_rank(x) not in (None, len(shape)):
        raise UnsupportedOpError("with items that differ in rank")
    items = x.items or zeros(c, [0, *shape], x.item_dtype)
    if x.heap is None and c.same_shape(items.shape[1:], shape):
        return dataclasses.replace(x, items=_written(c, items, begin, rows))
    x = on_heap(c, x, len(shape))
    assert x.items is not None and x.heap is not None
    elements, used = moved(c, rows, lambda own: flatten(c, own, own.rank)), x.heap.shape[0]
    items = _written(c, x.items, begin, _locations(c, used, count, shape))
    return dataclasses.replace(x, items=items, heap=_written(c, x.heap, used, elements))


def resized(c: Context, x: TensorList, length: Dim) -> TensorList:
    items = x.items
    if items is not None and not c.proves(as_expr(items.shape[0]) <= length):
        shape = [minimum(items.shape[0], length), *items.shape[1:]]
        items = moved(c, items, lambda rows: window(c, rows, [0] * rows.rank, shape))
    return dataclasses.replace(x, length=c.name_size(length), items=items)


def _readable(c: Context, x: TensorList, declared: Declared) -> tuple[Value, Declared]:
    """The rows of `items`, and the shape of an item as far as the model says it."""
    shape = merged(x.declared, declared)
    if x.items is None:
        if shape is None or not _is_whole(shape):
            raise UnsupportedOpError("of a list that nothing has written, and whose shape is open")
        return zeros(c, [0, *shape], x.item_dtype), shape
    if not _is_whole(shape):
        message = "the list has no item to tell the shape of the others by"
        c.require(as_expr(x.items.shape[0]) > 0, [message])
    return x.items, shape


def read(c: Context, x: TensorList, index: Dim, declared: Declared = None) -> Value:
    inside = all_of(as_expr(index) >= 0, as_expr(index) < x.length)
    c.require(inside, ["item ", index, " is not in a list of ", x.length])
    items, shape = _readable(c, x, declared)

    def row(rows: Value) -> Value:
        if c.same(rows.shape[0], x.length):
            begin = [index, *[0] * (rows.rank - 1)]
            return c.reshape(window(c, rows, begin, [1, *rows.shape[1:]]), rows.shape[1:])
        return c.apply(op.pick, rows, Value.of_elements(index, "int64"), c.scalar(0, rows.dtype))

    if x.heap is None:
        return moved(c, fitted(c, items, shape), row)
    mark, *sizes = c.sizes(row(items))
    c.require(as_expr(mark) > 0, ["item ", index, " has not been written"])
    sizes = list(map(c.name_size, sizes))
    elements = moved(c, x.heap, lambda heap: window(c, heap, [mark - 1], [product(sizes)]))
    item = fitted(c, moved(c, elements, lambda flat: c.reshape(flat, [1, *sizes])), shape)
    return moved(c, item, lambda own: c.reshape(own, own.shape[1:]))


def _common_sizes(c: Context, places: Value, first: int) -> list[Dim]:
    """The sizes, from this axis on, that all the items in a heap must have."""
    count, width = places.shape[0], int(places.shape[1]) - 1 - first
    if not width:
        return []
    sizes = window(c, places, [0, 1 + first], [count, width])
    largest = with_number(c, "Maximum", reduce(c, sizes, "max", [0]), 0)
    is_unset = with_number(c, "Equal", window(c, places, [0, 0], [count, 1]), 0)
    agrees = compute(c, "LogicalOr", is_unset, compute(c, "Equal", sizes, largest))
    c.require_all(agrees, "the items differ in shape")
    return list(map(c.name_size, c.sizes(largest)))


def stacked(c: Context, x: TensorList, declared: Declared = None, at: Value | None = None) -> Value:
    """All the items as one tensor, or those at some indices."""
    items, shape = _readable(c, x, declared)
    items = _written(c, items, x.length)
    items = moved(c, items, lambda rows: c.relabel(rows, [x.length, *rows.shape[1:]]))
    if at is not None:
        items = moved(c, items, lambda rows: gather(c, rows, at))
    if x.heap is None:
        return fitted(c, items, shape)
    sizes = c.new_shape([items.shape[0], *_common_sizes(c, items, 0)])
    marks = window(c, items, [0, 0], [sizes[0], 1])
    places = compute(c, "AddV2", marks, iota(c, c.name_size(product(sizes[1:]))))
    places = choose(c, "Greater", marks, 0, with_number(c, "Sub", places, 1), c.scalar(-1, "int64"))

    def picked(heap: Value) -> Value:
        return c.reshape(c.apply(op.pick, heap, places, c.scalar(0, heap.dtype)), sizes)

    return fitted(c, moved(c, x.heap, picked), shape)


def concatenated(c: Context, x: TensorList, declared: Declared = None) -> list[Value]:
    """The items joined along their first axis, and the length of each."""
    if x.heap is None and x.items is not None and declared is not None:
        declared = (x.items.shape[1], *declared[1:])  # so that the list may be empty
    if x.heap is None:
        rows = stacked(c, x, declared)
        expect(rows.rank > 1, "the items must not be scalars")
        lengths = c.broadcast_to(Value.of_elements(rows.shape[1], "int64"), [x.length])
        return [moved(c, rows, lambda own: flatten(c, own, 2)), lengths]
    assert x.items is not None
    expect(bool(item_rank(x)), "the items must not be scalars")
    places = c.relabel(_written(c, x.items, x.length), [x.length, x.items.shape[1]])
    known = (merged(x.declared, declared) or (None,))[1:]
    if _is_whole(known) and len(known) + 1 == item_rank(x):
        inner = list(known)
    else:
        inner = _common_sizes(c, places, 1)
    lengths, width = column(c, places, 1), Value.of_elements(c.simplify(product(inner)), "int64")
    runs = rows_of_lengths(c, lengths)
    firsts = compute(c, "Mul", runs.columns(), width)
    firsts = compute(c, "AddV2", gather(c, column(c, places, 0), runs.ids), firsts)
    offsets = with_number(c, "Sub", iota(c, c.name_size(product(inner))), 1)
    wanted = compute(c, "AddV2", c.reshape(firsts, [*firsts.shape, 1]), offsets)
    shape = [*firsts.shape, *inner]
    return [moved(c, x.heap, lambda heap: c.reshape(gather(c, heap, wanted), shape)), lengths]


def split(c: Context, values: Value, splits: Value) -> TensorList:
    """The pieces of a tensor between row splits."""
    expect(values.rank > 0, "a scalar cannot be split")
    rows, inner = Rows(c, splits, values.shape[0]), values.shape[1:]
    starts, lengths = rows.bounds()
    width = Value.of_elements(c.simplify(product(inner)), "int64")
    marks = with_number(c, "AddV2", compute(c, "Mul", starts, width), 1)
    sizes = (c.broadcast_to(Value.of_elements(size, "int64"), [rows.count]) for size in inner)
    made = new_list(c, values.dtype, rows.count, (None, *inner))
    made.items = pack(c, marks, lengths, *sizes, axis=1)
    made.heap = moved(c, values, lambda own: flatten(c, own, own.rank))
    return made
