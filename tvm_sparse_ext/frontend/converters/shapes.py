"""Operators that read, change or fill shapes."""

from collections.abc import Sequence

import numpy as np

from ... import op
from ...ir.scalars import (
    Dim,
    all_of,
    any_of,
    as_expr,
    describe,
    equal,
    maximum,
    product,
    select,
    static,
)
from ...ir.workarounds import divisor
from ...op.checks import equal_shapes, valid_shape
from ...op.operands import expect
from ..context import Context
from ..library.shapes import concatenate, fill, insert_axis, pack, permute
from ..registry import EVERY, converter
from ..values import Kind, Value


@converter("Shape", strings=True, kinds=[Kind.LIST])
def shape(_c: Context, x: Value, *, out_type: str = "int32") -> Value:
    return Value.of_elements(x.shape, out_type)


@converter("ShapeN", strings=True)
def shape_n(c: Context, *values: Value, out_type: str = "int32") -> list[Value]:
    return [shape(c, value, out_type=out_type) for value in values]


@converter("Size", strings=True)
def size(_c: Context, x: Value, *, out_type: str = "int32") -> Value:
    return Value.of_elements(x.size, out_type)


@converter("Rank", strings=True)
def rank(_c: Context, x: Value) -> Value:
    return Value.of_elements(x.rank, "int32")


@converter("EnsureShape", folds=True, moves=EVERY)
def ensure_shape(c: Context, x: Value, *, shape: Sequence[int | None] | None) -> Value:
    if shape is None:
        return x
    expect(len(shape) == x.rank, f"the tensor must have rank {len(shape)}")
    sizes = [own if wanted is None else wanted for own, wanted in zip(x.shape, shape, strict=True)]
    return c.with_shape(x, sizes, "the tensor")


@converter("Reshape", sizes=[1], ranks={1: 1}, folds=True, moves=EVERY)
def reshape(c: Context, x: Value, shape: Value) -> Value:
    c.on_host(x)
    wanted = c.sizes(shape)
    message = ["cannot reshape ", *describe(x.shape), " to ", *describe(wanted)]
    open_axes = [axis for axis, size in enumerate(wanted) if not c.proves(as_expr(size) >= 0)]
    sizes = list(wanted)
    if open_axes:
        inferring = [equal(wanted[axis], -1) for axis in open_axes]
        c.require(sum(flag.astype("int64") for flag in inferring) <= 1, message)
        given = [c.simplify(select(equal(size, -1), 1, size)) for size in wanted]
        missing = _missing_size(c, x.shape, given)
        for axis, flag in zip(open_axes, inferring, strict=True):
            sizes[axis] = c.simplify(select(flag, missing, wanted[axis]))
    if not c.same(product(sizes), x.size):
        sizes = c.new_shape(sizes)
        c.require(equal(product(sizes), x.size), message)
    elif any(not c.is_made_of_sizes(size) or (static(size) or 0) < 0 for size in sizes):
        sizes = c.new_shape(sizes)
    return c.reshape(x, [c.name_size(size) for size in sizes])


def _missing_size(c: Context, shape: Sequence[Dim], given: Sequence[Dim]) -> Dim:
    """What -1 stands for. TensorFlow ignores sizes of zero when the new shape has one."""
    rest, divisors = list(shape), []
    for size in given:
        twin = next((axis for axis, own in enumerate(rest) if c.same(own, size)), None)
        if twin is None:
            divisors.append(size)
        else:
            del rest[twin]
    has_zero = any_of(*(equal(size, 0) for size in divisors))
    elements = product(select(has_zero, maximum(size, 1), size) for size in rest)
    for size in divisors:
        elements = as_expr(elements) // divisor(size)
    return c.simplify(elements)


@converter("ExpandDims", folds=True, moves=EVERY)
def expand_dims(c: Context, x: Value, axis: Value) -> Value:
    c.on_host(x)
    return insert_axis(c, x, c.axis(axis, x.rank + 1))


@converter("Squeeze", folds=True, moves=EVERY)
def squeeze(c: Context, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    c.on_host(x)
    axes = {c.axis(axis, x.rank) for axis in squeeze_dims}
    if not axes:  # open sizes stay; `squeezes` looks after those
        axes = {axis for axis, size in enumerate(x.shape) if static(size) == 1}
    ones = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    c.require(*equal_shapes("the squeezed tensor", x.shape, ones))
    return c.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converter("Transpose", folds=True, moves=EVERY)
def transpose(c: Context, x: Value, perm: Value) -> Value:
    return permute(c, x, [c.axis(axis, x.rank) for axis in c.integers(perm, "a permutation")])


@converter("ConcatV2", folds=True, moves=EVERY)
def concat_v2(c: Context, *operands: Value) -> Value:
    return concatenate(c, operands[:-1], c.axis(operands[-1], operands[0].rank))


@converter("Concat", folds=True, moves=EVERY)
def concat(c: Context, axis: Value, *values: Value) -> Value:
    return concat_v2(c, *values, axis)


converter("Pack", folds=True, moves=EVERY)(pack)


converter("Fill", sizes=[0], folds=True, moves=EVERY)(fill)


@converter("OnesLike", keeps_shape=True)
@converter("ZerosLike", keeps_shape=True, moves=EVERY)
def filled_like(c: Context, x: Value) -> Value:
    return c.broadcast_to(c.scalar(c.op == "OnesLike", x.dtype), x.shape)


@converter("BroadcastTo", sizes=[1], folds=True, moves=EVERY)
def broadcast_to(c: Context, x: Value, shape: Value) -> Value:
    sizes = c.new_shape(c.sizes(shape))
    expect(x.rank <= len(sizes), "the tensor has more axes than the shape")
    pairs = zip(x.shape, sizes[len(sizes) - x.rank :], strict=True)
    fits = all_of(*(any_of(equal(own, size), equal(own, 1)) for own, size in pairs))
    c.require(fits, ["cannot broadcast ", *describe(x.shape), " to ", *describe(sizes)])
    return c.broadcast_to(x, sizes)


@converter("Tile", sizes=[1], folds=True, moves=EVERY)
def tile(c: Context, x: Value, multiples: Value) -> Value:
    counts = c.sizes(multiples)
    expect(len(counts) == x.rank, f"there must be {x.rank} multiples")
    c.require(*valid_shape([*x.shape, *counts]))
    pairs = list(zip(x.shape, counts, strict=True))
    sizes = [c.name_size(size * count) for size, count in pairs]
    if all(1 in (static(size), static(count)) for size, count in pairs):
        return c.broadcast_to(x, sizes)
    if Value(x.dtype, tuple(sizes)).fits_on_host and (arrays := c.on_host(x)):
        return Value.of_elements(np.tile(arrays[0], counts), x.dtype)
    return c.apply(op.tile, x, sizes)


@converter("ParallelConcat", ignores=["shape"], moves=EVERY)
def parallel_concat(c: Context, *rows: Value) -> Value:
    return concatenate(c, [c.with_shape(x, [1, *x.shape[1:]], "each operand") for x in rows], 0)


@converter("BroadcastArgs", sizes=[0, 1], ranks={0: 1, 1: 1})
def broadcast_args(c: Context, first: Value, second: Value) -> Value:
    shapes = [c.new_shape(c.sizes(shape)) for shape in (first, second)]
    return Value.of_elements(c.common_shape(*shapes), first.dtype)
