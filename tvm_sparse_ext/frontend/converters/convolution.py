"""Convolutions and pooling over two axes, as patches that a product or a reduction combines."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, all_of, as_expr, describe, equal, is_float, maximum, product, static
from ...op.checks import valid_shape
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, choose, compute
from ..library.reductions import matrix_product, reduce
from ..library.shapes import flatten, permute, vector, window
from ..registry import EVERY, converter
from ..values import Value

_PLANE = slice(1, 3)


class _Windows:
    """How windows slide over an image. Here every tensor and attribute has its channels last."""

    def __init__(
        self,
        c: Context,
        data_format: str,
        strides: Sequence[int],
        padding: str,
        explicit: Sequence[int] = (),
        dilations: Sequence[int] = (1, 1, 1, 1),
    ) -> None:
        if data_format not in ("NHWC", "NCHW"):
            raise UnsupportedOpError(f"in the format {data_format}")
        self._c, self._order = c, [data_format.index(axis) for axis in "NHWC"]
        self._strides, self._dilations = self.in_plane(strides), self.in_plane(dilations)
        self._is_same = padding == "SAME"
        pairs = [(0, 0)] * 4
        if padding == "EXPLICIT":
            pairs = list(zip(explicit[::2], explicit[1::2], strict=True))
        self._pads = [pairs[axis] for axis in self._order[_PLANE]]

    def in_plane(self, numbers: Sequence[int]) -> list[int]:
        batch, *plane, channels = (numbers[axis] for axis in self._order)
        if (batch, channels) != (1, 1):
            raise UnsupportedOpError("across the batch or the channels")
        expect(min(plane) > 0, "strides, dilations and windows must be positive")
        return plane

    def channels_last(self, x: Value) -> Value:
        expect(x.rank == 4, "the input must have rank 4")
        return permute(self._c, x, self._order)

    def restore(self, x: Value) -> Value:
        return permute(self._c, x, [self._order.index(axis) for axis in range(4)])

    def patches(self, x: Value, window: Sequence[int], fill: float = 0) -> Value:
        """The windows as `[batch, rows, columns, *window, channels]`, padded with `fill`."""
        c, counts, before, padded = self._c, [], [0], [x.shape[0]]
        axes = zip(x.shape[_PLANE], window, self._strides, self._dilations, self._pads, strict=True)
        for size, length, stride, gap, (low, high) in axes:
            reach = (length - 1) * gap + 1
            if self._is_same:
                counts.append(c.name_size((size + stride - 1) // stride))
                if stride == 1:
                    extra = reach - 1
                else:
                    extra = maximum((counts[-1] - 1) * stride + reach - size, 0)
                low, high = c.simplify(extra // 2), c.simplify(extra - extra // 2)
            else:
                room = as_expr(size + low + high - reach + stride)
                c.require(room > -stride, [f"a window of {reach} does not fit a size of ", size])
                counts.append(c.name_size(maximum(room, 0) // stride))
            before.append(low)
            padded.append(c.name_size(size + low + high))
        if not c.same_shape(padded, x.shape[:3]):
            x = c.apply(
                op.pad, x, [*before, 0], c.new_shape([*padded, x.shape[3]]), c.scalar(fill, x.dtype)
            )
        shape = [x.shape[0], *counts, *window, x.shape[3]]
        if [*window, *self._strides] == [1] * 4 or 0 in map(static, shape):
            return c.reshape(x, shape)
        steps = {"strides": self._strides, "dilations": self._dilations}
        return c.apply(op.patches, x, *counts, window=list(window), **steps)


@converter("Conv2D", "DepthwiseConv2dNative", ignores=["use_cudnn_on_gpu"], ranks={0: 4, 1: 4})
def convolution(
    c: Context,
    x: Value,
    filters: Value,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    dilations: Sequence[int] = (1, 1, 1, 1),
) -> Value:
    windows = _Windows(c, data_format, strides, padding, explicit_paddings, dilations)
    x = windows.channels_last(x)
    expect(filters.rank == 4, "the filters must have rank 4")
    if not all(isinstance(size, int) for size in filters.shape):
        raise UnsupportedOpError("with filters whose shape is known only at run time")
    *window, depth, _ = filters.shape
    expect(filters.size > 0, "the filters must not be empty")
    if c.op != "Conv2D" or static(x.shape[3]) is None:
        x = c.with_shape(x, [*x.shape[:3], depth], "the input")
    combine = _filter_all if c.op == "Conv2D" else _filter_each
    return windows.restore(combine(c, windows.patches(x, window), filters))


def _filter_all(c: Context, patches: Value, filters: Value) -> Value:
    """A convolution of the patches, as one matrix product for each group of channels."""
    (*lead, height, width, channels), (depth, count) = patches.shape, filters.shape[2:]
    rows, groups, area = c.name_size(product(lead)), channels // depth, height * width
    expect(
        groups > 0 and not channels % depth and not count % groups,
        "the channels do not fit the filters",
    )
    if groups == 1:
        left = c.reshape(patches, [rows, area * depth])
        right = c.reshape(filters, [area * depth, count])
        return c.reshape(matrix_product(c, left, right, False, False), [*lead, count])
    left = permute(c, c.reshape(patches, [rows, area, groups, depth]), [2, 0, 1, 3])
    right = permute(c, c.reshape(filters, [area * depth, groups, count // groups]), [1, 0, 2])
    sums = matrix_product(c, c.reshape(left, [groups, rows, area * depth]), right, False, False)
    return c.reshape(permute(c, sums, [1, 0, 2]), [*lead, count])


def _filter_each(c: Context, patches: Value, filters: Value) -> Value:
    """A depthwise convolution of the patches, in which each channel has filters of its own."""
    *_, channels, copies = filters.shape
    if copies > 1:
        patches = c.reshape(patches, [*patches.shape, 1])
    else:
        filters = c.reshape(filters, filters.shape[:3])
    sums = reduce(c, compute(c, "Mul", patches, filters), "sum", [3, 4])
    return c.reshape(sums, [*sums.shape[:3], channels * copies])


@converter("MaxPool", ranks={0: 4})
def max_pool(
    c: Context,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value:
    """Max pooling. As in TensorFlow, NaN and minus infinity count as the lowest finite number."""
    windows = _Windows(c, data_format, strides, padding, explicit_paddings)
    lowest: Any = (ml_dtypes.finfo if is_float(x.dtype) else np.iinfo)(x.dtype).min
    x = windows.channels_last(x)
    x = choose(c, "Greater", x, lowest, x, c.scalar(lowest, x.dtype))
    return windows.restore(
        reduce(c, windows.patches(x, windows.in_plane(ksize), lowest), "max", [3, 4])
    )


@converter("MaxPoolV2", ranks={0: 4})
def max_pool_v2(
    c: Context, x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str = "NHWC"
) -> Value:
    window, steps = c.integers(ksize, "a window"), c.integers(strides, "strides")
    return max_pool(c, x, ksize=window, strides=steps, padding=padding, data_format=data_format)


@converter("AvgPool", ranks={0: 4})
def average_pool(
    c: Context,
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
) -> Value:
    windows = _Windows(c, data_format, strides, padding)
    x, window = windows.channels_last(x), windows.in_plane(ksize)

    def sums(image: Value) -> Term:
        return Term(c, reduce(c, windows.patches(image, window), "sum", [3, 4]))

    ones = c.broadcast_to(c.scalar(1, x.dtype), [1, *x.shape[_PLANE], 1])
    return windows.restore(
        (sums(x) / (sums(ones) if padding == "SAME" else math.prod(window))).value
    )


def _blocks(
    c: Context, x: Value, block: Value, edges: Value
) -> tuple[list[int], list[Dim], list[Dim]]:
    """The size of a block, and what is padded or cropped before and behind each of its axes."""
    sizes = c.integers(block, "a block shape")
    expect(x.rank > len(sizes) and min(sizes, default=1) > 0, "the block shape does not fit")
    amounts = c.sizes(flatten(c, c.with_shape(edges, [len(sizes), 2], "the edges"), 2))
    c.require(*valid_shape(amounts))
    c.note_sizes(amounts)
    return sizes, amounts[::2], amounts[1::2]


@converter("SpaceToBatchND", sizes=[2], moves=EVERY)
def space_to_batch(c: Context, x: Value, block: Value, paddings: Value) -> Value:
    sizes, before, behind = _blocks(c, x, block, paddings)
    count = len(sizes)
    batch, rest = x.shape[0], x.shape[1 + count :]
    padded = c.new_shape(
        [c.simplify(sum(own)) for own in zip(before, x.shape[1:], behind, strict=False)]
    )
    fits = all_of(*(equal(n % size, 0) for n, size in zip(padded, sizes, strict=True)))
    c.require(fits, ["the sizes ", *describe(padded), f" are no multiples of {sizes}"])
    x = c.apply(
        op.pad, x, [0, *before, *[0] * len(rest)], [batch, *padded, *rest], c.scalar(0, x.dtype)
    )
    outer = [c.name_size(n // size) for n, size in zip(padded, sizes, strict=True)]
    x = c.reshape(x, [batch, *itertools.chain(*zip(outer, sizes, strict=True)), *rest])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)]
    return c.reshape(permute(c, x, order), [c.name_size(batch * math.prod(sizes)), *outer, *rest])


@converter("BatchToSpaceND", sizes=[2], moves=EVERY)
def batch_to_space(c: Context, x: Value, block: Value, crops: Value) -> Value:
    sizes, before, behind = _blocks(c, x, block, crops)
    count, area = len(sizes), math.prod(sizes)
    c.require(
        equal(x.shape[0] % area, 0), ["a batch of ", x.shape[0], f" is no multiple of {area}"]
    )
    batch = c.name_size(x.shape[0] // area)
    outer, rest = x.shape[1 : 1 + count], x.shape[1 + count :]
    x = c.reshape(x, [*sizes, batch, *outer, *rest])
    pairs = (axis for i in range(count) for axis in (count + 1 + i, i))
    whole = [c.name_size(n * size) for n, size in zip(outer, sizes, strict=True)]
    x = c.reshape(
        permute(c, x, [count, *pairs, *range(2 * count + 1, x.rank)]), [batch, *whole, *rest]
    )
    kept = c.new_shape(
        [c.simplify(n - a - b) for n, a, b in zip(whole, before, behind, strict=True)]
    )
    return window(c, x, [0, *before, *[0] * len(rest)], [batch, *kept, *rest])


@converter("SpaceToBatch", "BatchToSpace", sizes=[1], moves=EVERY)
def with_square_blocks(c: Context, x: Value, edges: Value, *, block_size: int) -> Value:
    move = space_to_batch if c.op == "SpaceToBatch" else batch_to_space
    return move(c, x, vector([block_size] * 2), edges)
