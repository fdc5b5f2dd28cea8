"""How values cross the edge of a branch or a loop, where only tensors can.

An outline is a value without contents, which has None for each size that is not known outside.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, Expr, symbols_in
from ...op.operands import expect
from ..context import Context
from ..string_values import as_spans, from_spans
from ..values import Kind, TensorList, Value
from . import lists


def outline_of(value: Value, known: set[Expr]) -> Value:
    def size(own: Dim | None) -> Dim | None:
        return own if own is not None and known.issuperset(symbols_in([own])) else None

    if isinstance(value, TensorList):
        return dataclasses.replace(
            value,
            shape=(None,) * value.rank,
            length=size(value.length),
            declared=value.declared and tuple(map(size, value.declared)),
            items=value.items and outline_of(value.items, known),
            heap=value.heap and outline_of(value.heap, known),
        )
    if value.kind not in (Kind.TENSOR, Kind.STRING):
        raise UnsupportedOpError(f"that chooses between {value.kind.value}")
    return Value(value.dtype, tuple(map(size, value.shape)))


def _common_sizes(c: Context, first: Sequence[Dim], second: Sequence[Dim]) -> tuple[Dim, ...]:
    if len(first) != len(second):
        raise UnsupportedOpError("with a value whose rank depends on the path taken")
    pairs = zip(first, second, strict=True)
    return tuple(a if a is not None and b is not None and c.same(a, b) else None for a, b in pairs)


def common_outline(c: Context, first: Value, second: Value) -> Value:
    """The outline that values of both fit."""
    expect(first.dtype == second.dtype, f"a value is both {first.dtype} and {second.dtype}")
    if not isinstance(first, TensorList) or not isinstance(second, TensorList):
        return Value(first.dtype, _common_sizes(c, first.shape, second.shape))
    written = [x for x in (first, second) if x.items is not None]
    common = dataclasses.replace(written[0] if written else first, declared=None)
    [common.length] = _common_sizes(c, [first.length], [second.length])
    if first.declared is not None and second.declared is not None:
        common.declared = _common_sizes(c, first.declared, second.declared)
    if len({lists.item_rank(x) for x in written}) > 1:
        raise UnsupportedOpError("with a list whose items differ in rank")
    if any(x.heap is not None for x in written):
        common.items = Value("int64", (None, (lists.item_rank(written[0]) or 0) + 1))
        common.heap = Value(common.item_dtype, (None,))
    elif first.items is not None and second.items is not None:
        common.items = common_outline(c, first.items, second.items)
    elif common.items is not None:
        common.items = Value(common.item_dtype, (None, *common.items.shape[1:]))
    return common


def openness(outline: Value) -> Hashable:
    """A key that changes whenever an outline has to become more general."""
    if not isinstance(outline, TensorList):
        return tuple(size is None for size in outline.shape)
    declared = outline.declared and openness(Value("", outline.declared))
    parts = (x and openness(x) for x in (outline.items, outline.heap))
    return outline.length is None, declared, *parts


def tensors_of(c: Context, value: Value, outline: Value) -> list[Value]:
    """The tensors that stand for a value with this outline."""
    if not isinstance(value, TensorList) or not isinstance(outline, TensorList):
        return list(as_spans(c, value)) if value.kind is Kind.STRING else [value]
    tensors = [Value.of_elements(value.length, "int64")] if outline.length is None else []
    if outline.items is None:
        return tensors
    value = dataclasses.replace(value, item_dtype=outline.item_dtype)
    if outline.heap is not None:
        value = lists.on_heap(c, value, lists.item_rank(outline) or 0)
    empty = [0 if size is None else size for size in outline.items.shape]
    parts = value.items or lists.zeros(c, empty, value.item_dtype), value.heap
    return tensors + [x for part in parts if part for x in tensors_of(c, part, part)]


def value_of(c: Context, outline: Value, take: Callable[[str, list[Dim]], Expr]) -> Value:
    """Undoes `tensors_of`. `take` gives the next tensor, as one of a dtype and a shape."""

    def tensor(dtype: str, shape: Sequence[Dim]) -> Value:
        return c.adopt(take(dtype, [c.new_size("n") if size is None else size for size in shape]))

    if outline.kind is Kind.STRING:
        return from_spans(c, tensor("uint8", [None]), tensor("int64", outline.shape))
    if not isinstance(outline, TensorList):
        return tensor(outline.dtype, outline.shape)
    length = c.name_size(c.size(tensor("int64", []))) if outline.length is None else outline.length
    items, heap = (part and value_of(c, part, take) for part in (outline.items, outline.heap))
    shape = (length,) * outline.rank
    return dataclasses.replace(outline, shape=shape, length=length, items=items, heap=heap)
