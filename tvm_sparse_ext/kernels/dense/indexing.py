"""Injective stages that move elements without looking at them."""

import functools
import operator
from collections.abc import Sequence

import tvm
from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    any_of,
    as_expr,
    as_index,
    const,
    equal,
    is_float,
    maximum,
    minimum,
    outside,
    product,
    ravel,
    same,
    select,
)
from ...ir.workarounds import same_bits
from ..language.primitives import Primitives
from ..language.scalar import add, multiply
from ..language.stage import injective, opaque


def gather(data: te.Tensor, indices: te.Tensor, axis: int, batch_dims: int = 0) -> te.Tensor:
    """The slices of `data` along `axis` at indices that have been checked."""
    after = axis + len(indices.shape) - batch_dims
    shape = [*data.shape[:axis], *indices.shape[batch_dims:], *data.shape[axis + 1 :]]

    def element(*i: Expr) -> Expr:
        chosen = as_index(indices(*i[:batch_dims], *i[axis:after]))
        return data(*i[:axis], chosen, *i[after:])

    return injective("gather", shape, element)


def gather_nd(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
    """The slices of `data` at coordinates that have been checked."""
    lead, depth = len(indices.shape) - 1, int(indices.shape[-1])

    def element(*i: Expr) -> Expr:
        return data(*(as_index(indices(*i[:lead], axis)) for axis in range(depth)), *i[lead:])

    return injective("gather_nd", [*indices.shape[:lead], *data.shape[depth:]], element)


def window(
    data: te.Tensor, begin: Sequence[Dim], shape: Sequence[Dim], strides: Sequence[int]
) -> te.Tensor:
    def element(*index: Expr) -> Expr:
        return data(*(b + i * s for b, i, s in zip(begin, index, strides, strict=True)))

    return injective("window", shape, element)


def broadcast_element(data: te.Tensor, index: Sequence[Expr], shape: Sequence[Dim]) -> Expr:
    """The element of `data` that lands at `index` when it is broadcast to `shape`."""

    def source(i: Expr, size: Dim, own: Dim) -> Expr:
        if same(own, size):
            return i
        return const(0) if same(own, 1) else minimum(i, own - 1)

    skipped = len(shape) - len(data.shape)
    axes = zip(index[skipped:], shape[skipped:], data.shape, strict=True)
    return as_expr(data(*(source(i, size, own) for i, size, own in axes)))


def broadcast(data: te.Tensor, shape: Sequence[Dim]) -> te.Tensor:
    """`data`, broadcast to `shape`. Unlike in TOPI, a symbolic size may turn out to be 1."""
    return injective("broadcast", shape, lambda *index: broadcast_element(data, index, shape))


def tile(data: te.Tensor, shape: Sequence[Dim]) -> te.Tensor:
    def element(*index: Expr) -> Expr:
        axes = zip(index, shape, data.shape, strict=True)
        return data(
            *(i if same(own, size) else tirx.truncmod(i, maximum(own, 1)) for i, size, own in axes)
        )

    return injective("tile", shape, element)


def from_scalars(values: Sequence[Dim], shape: Sequence[int], dtype: str) -> te.Tensor:
    """A small tensor that holds `values` in row-major order."""

    def element(*index: Expr) -> Expr:
        position, result = ravel(index, shape), const(0)
        for place, value in enumerate(values):
            result = select(equal(position, place), as_index(value), result)
        return result.astype(dtype)

    return injective("from_scalars", shape, element)


def pick(data: te.Tensor, indices: te.Tensor, default: te.Tensor) -> te.Tensor:
    """`data[indices]`, with `default`, broadcast to a row, for an index that is out of range."""
    lead, shape = len(indices.shape), [*indices.shape, *data.shape[1:]]

    def element(*i: Expr) -> Expr:
        chosen = as_index(indices(*i[:lead]))
        fallback = broadcast_element(default, i[lead:], shape[lead:])
        return tirx.if_then_else(outside(chosen, data.shape[0]), fallback, data(chosen, *i[lead:]))

    return injective("pick", shape, element)


def pad(
    data: te.Tensor, before: Sequence[Dim], shape: Sequence[Dim], value: te.Tensor
) -> te.Tensor:
    def element(*index: Expr) -> Expr:
        inner = [i - start for i, start in zip(index, before, strict=True)]
        return tirx.if_then_else(any_of(*map(outside, inner, data.shape)), value(), data(*inner))

    return injective("pad", shape, element)


def weighted_index(indices: te.Tensor, strides: Sequence[Dim]) -> te.Tensor:
    """For each row of coordinates, their sum weighted by `strides`. It may wrap."""

    def element(i: Expr) -> Expr:
        terms = (multiply(as_index(indices[i, a]), as_expr(n)) for a, n in enumerate(strides))
        return functools.reduce(add, terms, const(0))

    return injective("weighted_index", indices.shape[:1], element)


def one_hot(indices: te.Tensor, depth: Dim, on: te.Tensor, off: te.Tensor) -> te.Tensor:
    def element(*i: Expr) -> Expr:
        return select(equal(as_index(indices(*i[:-1])), i[-1]), on(), off())

    return injective("one_hot", [*indices.shape, depth], element)


def write_rows(data: te.Tensor, rows: Dim, begin: Dim, *part: te.Tensor) -> te.Tensor:
    """`data` and then zeros, up to `rows`, with `part` over those from `begin` on."""
    dtype, width = str(data.dtype), product(data.shape[1:])

    def body(k: Primitives, *buffers: Buffer) -> None:
        old, *new, out = map(k.flat, buffers)
        kept = k.let(old.shape[0])
        k.map([kept], lambda i: k.store(out, i, old[i]))
        k.map([out.shape[0] - kept], lambda i: k.store(out, kept + i, const(0, dtype)))
        if new:
            k.map(new[0].shape, lambda i: k.store(out, begin * width + i, new[0][i]))

    return opaque("write_rows", [data, *part], [([rows, *data.shape[1:]], dtype)], body)[0]


def patches(
    images: te.Tensor,
    rows: Dim,
    columns: Dim,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> te.Tensor:
    """The windows of `[batch, height, width, channels]`, which must all lie inside it, as
    `[batch, rows, columns, *window, channels]`."""

    def element(
        image: Expr, row: Expr, column: Expr, down: Expr, right: Expr, channel: Expr
    ) -> Expr:
        axes = zip((row, column), strides, (down, right), dilations, strict=True)
        return images(image, *(i * stride + j * gap for i, stride, j, gap in axes), channel)

    shape = [images.shape[0], rows, columns, *window, images.shape[3]]
    return injective("patches", shape, element)


def bitcast(data: te.Tensor, dtype: str) -> te.Tensor:
    """The bytes of each row of a matrix, which holds one number of the wider type, as the other."""
    own, bits = tvm.DataType(str(data.dtype)).bits, tvm.DataType(dtype).bits

    def unsigned(row: Expr, column: Dim) -> Expr:
        value, kind = as_expr(data[row, column]), f"uint{own}"
        return (
            tirx.reinterpret(kind, value) if is_float(str(data.dtype)) else same_bits(value, kind)
        )

    def element(row: Expr, column: Expr) -> Expr:
        if bits < own:
            word = (unsigned(row, 0) >> (column * bits).astype(f"uint{own}")).astype(f"uint{bits}")
        else:
            pieces = (unsigned(row, j).astype(f"uint{bits}") for j in range(bits // own))
            shifted = (x << const(own * j, f"uint{bits}") for j, x in enumerate(pieces))
            word = functools.reduce(operator.or_, shifted)
        return tirx.reinterpret(dtype, word) if is_float(dtype) else same_bits(word, dtype)

    return injective("bitcast", [data.shape[0], max(own // bits, 1)], element)


def copy_row(data: te.Tensor, index: Dim) -> te.Tensor:
    width = product(data.shape[1:])

    def body(k: Primitives, data: Buffer, out: Buffer) -> None:
        source, target = k.flat(data), k.flat(out)
        k.map([width], lambda i: k.store(target, i, source[index * width + i]))

    return opaque("copy_row", [data], [([1, *data.shape[1:]], str(data.dtype))], body)[0]
