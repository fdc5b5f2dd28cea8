"""Rearranges the elements of values: windows, axes, joins."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, product, static
from ...op.operands import best_known, expect
from ..context import Context
from ..values import Value


def window(
    c: Context, x: Value, begin: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int] = ()
) -> Value:
    """A strided window of `x`. It must be known to lie inside, as nothing is checked."""
    strides = strides or [1] * x.rank
    begin, sizes = [c.simplify(b) for b in begin], [c.name_size(size) for size in sizes]
    if c.same_shape(sizes, x.shape) and all(stride == 1 for stride in strides):
        return x
    if all(isinstance(number, int) for number in [*begin, *sizes]) and (arrays := c.on_host(x)):
        starts = [slice(start, None, stride) for start, stride in zip(begin, strides, strict=True)]
        part = Value.of_elements(arrays[0][tuple(starts)][tuple(map(slice, sizes))], x.dtype)
        if c.to_copy(part):
            return part
    return c.apply(op.window, x, begin, sizes, strides)


def insert_axis(c: Context, x: Value, axis: int) -> Value:
    return c.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


def permute(c: Context, x: Value, axes: Sequence[int]) -> Value:
    expect(sorted(axes) == list(range(x.rank)), f"{axes} is not a permutation of {x.rank} axes")
    if list(axes) == sorted(axes):
        return x
    if arrays := c.to_copy(x):
        return Value.of_elements(arrays[0].transpose(axes), x.dtype)
    return c.apply(relax.op.permute_dims, x, list(axes))


def concatenate(c: Context, values: Sequence[Value], axis: int) -> Value:
    expect(len({(x.rank, x.dtype) for x in values}) == 1, "the operands differ in rank or dtype")
    common = [best_known(*sizes) for sizes in zip(*(x.shape for x in values), strict=True)]
    values = [
        c.with_shape(x, [*common[:axis], x.shape[axis], *common[axis + 1 :]], "each operand")
        for x in values
    ]
    values = [x for x in values if static(x.shape[axis]) != 0] or values[:1]
    if len(values) == 1:
        return values[0]
    if arrays := c.to_copy(*values):
        return Value.of_elements(np.concatenate(arrays, axis), values[0].dtype)
    return c.apply(relax.op.concat, values, axis)


def pack(c: Context, *values: Value, axis: int = 0) -> Value:
    c.on_host(*values)
    axis = c.axis(axis, values[0].rank + 1)
    expect(len({x.rank for x in values}) == 1, "the operands differ in rank")
    return concatenate(c, [insert_axis(c, x, axis) for x in values], axis)


def fill(c: Context, shape: Value, value: Value) -> Value:
    expect(value.rank == 0, "the value must be a scalar")
    return c.broadcast_to(value, c.new_shape(c.sizes(shape)))


def iota(c: Context, count: Dim) -> Value:
    return c.apply(op.iota, count)


def flatten(c: Context, x: Value, axes: int) -> Value:
    """The first `axes` axes as one."""
    return c.reshape(x, [c.name_size(product(x.shape[:axes])), *x.shape[axes:]])


def rows_for(c: Context, data: Value, labels: Value) -> tuple[Value, Value]:
    """`data` with a row for each label, and the labels as a vector. The shape of the data must
    start with that of the labels."""
    expect(data.rank >= labels.rank, "the data has fewer axes than its indices")
    data = c.with_shape(data, [*labels.shape, *data.shape[labels.rank :]], "the data")
    return flatten(c, data, labels.rank), flatten(c, labels, labels.rank)


def vector(sizes: Sequence[Dim]) -> Value:
    return Value.of_elements(list(sizes), "int64")


def column(c: Context, indices: Value, axis: int) -> Value:
    return c.reshape(window(c, indices, [0, axis], [indices.shape[0], 1]), indices.shape[:1])


def bitcast(c: Context, x: Value, dtype: str) -> Value:
    """The same bytes as another type. A last axis comes or goes if that has another size."""
    if "complex" in dtype or "bool" in (x.dtype, dtype):
        raise UnsupportedOpError(f"from {x.dtype} to {dtype}")
    own, size = np.dtype(x.dtype).itemsize, np.dtype(dtype).itemsize
    shape = [*x.shape, own // size] if own > size else list(x.shape)
    if own < size:
        expect(x.rank > 0, f"a scalar cannot become {dtype}")
        x, shape = c.with_shape(x, [*shape[:-1], size // own], "the input"), shape[:-1]
    if x.is_constant:
        x = Value.of_array(np.ascontiguousarray(c.elements(x)).ravel().view(dtype))
    if x.dtype == dtype:
        return c.reshape(x, shape)
    width = max(size // own, 1)
    rows = c.reshape(x, [c.name_size(x.size // width), width])
    return c.reshape(c.apply(op.bitcast, rows, dtype=dtype), shape)
