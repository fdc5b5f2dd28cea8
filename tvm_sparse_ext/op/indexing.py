"""Checked gathers, and ways to move elements that allow every size to be symbolic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..ir.scalars import Dim, Expr, all_of, as_expr, dtype_of, same_shape, static
from ..ir.values import constant_array, is_constant, shape_of, tensor_type
from ..kernels.dense import checks, scatter
from ..kernels.dense import indexing as kernels
from .checks import after, equal_shapes, require
from .definition import Operator, kernel_operator
from .kernel_calls import call_kernel, emit_kernel
from .operands import INDEX_DTYPES, as_shape, expect, tensor_shape
from .traits import Trait

GATHER = Operator("gather", "data: Tensor, indices: Tensor")
GATHER_ND = Operator("gather_nd", "data: Tensor, indices: Tensor")
WINDOW = Operator("window", "data: Tensor, begin: Tuple, shape: Shape", Trait.FOLDS)
BROADCAST = Operator("broadcast", "data: Tensor, shape: Shape", Trait.FOLDS)
TILE = Operator("tile", "data: Tensor, shape: Shape")
PICK = Operator("pick", "data: Tensor, indices: Tensor, default: Tensor")
PAD = Operator("pad", "data: Tensor, before: Tuple, shape: Shape, value: Tensor")
WEIGHTED_INDEX = Operator("weighted_index", "indices: Tensor, strides: Tuple")
IN_BOUNDS = Operator("in_bounds", "indices: Tensor, sizes: Tuple")
ONE_HOT = Operator("one_hot", "indices: Tensor, depth: Scalar, on: Tensor, off: Tensor")
COPY = Operator("copy", "data: Tensor")
FROM_SCALARS = Operator("from_scalars", "values: Tuple")

_GATHER_DTYPES = ("int16", *INDEX_DTYPES)


@GATHER.builder
def gather(
    data: Expr, indices: Expr, axis: int = 0, batch_dims: int = 0, *, node: str = ""
) -> relax.Call:
    """Takes slices of `data` along `axis`. An index that is negative or too large is an error."""
    return GATHER(data, indices, axis=axis, batch_dims=batch_dims, node=node)


@GATHER.relation
def _gather_type(data: Expr, indices: Expr, axis: int, batch_dims: int, node: str = "") -> Any:
    shape, picks = tensor_shape(data, "data"), tensor_shape(indices, "indices", (), _GATHER_DTYPES)
    expect(0 <= axis < len(shape), f"axis {axis} is out of range")
    expect(0 <= batch_dims <= min(axis, len(picks)), f"batch_dims {batch_dims} is out of range")
    return tensor_type([*shape[:axis], *picks[batch_dims:], *shape[axis + 1 :]], dtype_of(data))


@GATHER.legalization
def _legalize_gather(
    bb: relax.BlockBuilder, data: Expr, indices: Expr, axis: int, batch_dims: int, node: str = ""
) -> Expr:
    shape = shape_of(data)
    batch = equal_shapes("the batch", shape_of(indices)[:batch_dims], shape[:batch_dims])
    indices = require(bb, indices, [batch], node)
    # TensorFlow checks nothing when the slices are empty.
    has_slices = all_of(*(as_expr(size) > 0 for size in shape[:axis] + shape[axis + 1 :]))
    indices = _checked(bb, indices, [shape[axis]], has_slices, node)
    return call_kernel(bb, kernels.gather, data, indices, axis, batch_dims)


def _checked(
    bb: relax.BlockBuilder, indices: Expr, sizes: list[Dim], applies: Expr, node: str
) -> Expr:
    if not sizes:
        return indices
    if is_constant(indices) and all(isinstance(size, int) for size in sizes):
        known = constant_array(indices)
        if np.all((known >= 0) & (known < np.array(sizes))):
            return indices
    token = emit_kernel(bb, checks.check_indices, indices, sizes, applies, node)
    return bb.emit(after(indices, token))


@GATHER_ND.builder
def gather_nd(data: Expr, indices: Expr, *, node: str = "") -> relax.Call:
    """Takes the slices of `data` whose leading coordinates are the last axis of `indices`."""
    return GATHER_ND(data, indices, node=node)


@GATHER_ND.relation
def _gather_nd_type(data: Expr, indices: Expr, node: str = "") -> Any:
    shape, picks = tensor_shape(data, "data"), tensor_shape(indices, "indices", (), _GATHER_DTYPES)
    depth = static(picks[-1]) if picks else None
    expect(depth is not None, "the last size of indices must be static")
    expect(len(shape) >= max(depth or 0, 1), "the indices have more coordinates than data has axes")
    return tensor_type([*picks[:-1], *shape[depth:]], dtype_of(data))


@GATHER_ND.legalization
def _legalize_gather_nd(bb: relax.BlockBuilder, data: Expr, indices: Expr, node: str = "") -> Expr:
    sizes = shape_of(data)[: int(shape_of(indices)[-1])]
    return call_kernel(bb, kernels.gather_nd, data, _checked(bb, indices, sizes, all_of(), node))


@WINDOW.builder
def window(data: Expr, begin: Sequence[Dim], shape: Any, strides: Sequence[int]) -> relax.Call:
    """The elements `data[begin + index * strides]` for each index of `shape`. All must exist."""
    return WINDOW(data, begin, as_shape(shape), strides=strides)


@WINDOW.relation
def _window_type(data: Expr, _begin: Expr, shape: Expr, strides: Sequence[int]) -> Any:
    tensor_shape(data, "data", [len(strides)])
    return tensor_type(shape_of(shape), dtype_of(data))


@BROADCAST.builder
def broadcast(data: Expr, shape: Any) -> relax.Call:
    """Broadcasts `data`, each of whose sizes must equal that of `shape` or be 1 at run time."""
    return BROADCAST(data, as_shape(shape))


@TILE.builder
def tile(data: Expr, shape: Any) -> relax.Call:
    """Repeats `data` to fill `shape`, each of whose sizes must be a multiple of that of `data`."""
    return TILE(data, as_shape(shape))


@BROADCAST.relation
@TILE.relation
def _repeated_type(data: Expr, shape: Expr) -> Any:
    expect(len(tensor_shape(data, "data")) <= shape.ty.ndim, "data has more axes than the result")
    return tensor_type(shape_of(shape), dtype_of(data))


@FROM_SCALARS.builder
def from_scalars(values: Sequence[Dim], shape: Sequence[int], dtype: str) -> relax.Call:
    """A small tensor that holds integer expressions, in row-major order."""
    return FROM_SCALARS(values, shape=shape, dtype=dtype)


@FROM_SCALARS.relation
def _from_scalars_type(_values: Expr, shape: Sequence[int], dtype: str) -> Any:
    return tensor_type(shape, dtype)


@COPY.builder
def copy(data: Expr) -> relax.Call:
    """`data` in memory of its own."""
    return COPY(data)


@COPY.relation
def _copy_type(data: Expr) -> Any:
    return data.ty


@COPY.legalization
def _legalize_copy(bb: relax.BlockBuilder, data: Expr) -> Expr:
    return call_kernel(bb, kernels.broadcast, data, shape_of(data), name="copy")


@PICK.builder
def pick(data: Expr, indices: Expr, default: Expr) -> relax.Call:
    """`data[indices]`, with `default`, which must broadcast to a row, where one is out of range."""
    return PICK(data, indices, default)


@PICK.relation
def _pick_type(data: Expr, indices: Expr, default: Expr) -> Any:
    row = tensor_shape(data, "data", (), [dtype_of(default)])[1:]
    expect(default.ty.ndim < data.ty.ndim, "the default must broadcast to a row")
    return tensor_type([*tensor_shape(indices, "indices", (), INDEX_DTYPES), *row], dtype_of(data))


@PAD.builder
def pad(data: Expr, before: Sequence[Dim], shape: Any, value: Expr) -> relax.Call:
    """`data` at the offset `before` in a tensor of `shape` that is otherwise the scalar `value`."""
    return PAD(data, before, as_shape(shape), value)


@PAD.relation
def _pad_type(data: Expr, _before: Expr, shape: Expr, value: Expr) -> Any:
    tensor_shape(value, "the value", [0], [dtype_of(data)])
    return tensor_type(shape_of(shape), dtype_of(data))


@WEIGHTED_INDEX.builder
def weighted_index(indices: Expr, strides: Sequence[Dim]) -> relax.Call:
    """The int64 sum of each row's coordinates times `strides`. Nothing is checked."""
    return WEIGHTED_INDEX(indices, strides)


@WEIGHTED_INDEX.relation
def _weighted_type(indices: Expr, strides: Expr) -> Any:
    count, width = tensor_shape(indices, "indices", [2], _GATHER_DTYPES)
    expect(static(width) == len(strides), f"each index must have {len(strides)} coordinates")
    return tensor_type([count], "int64")


@IN_BOUNDS.builder
def in_bounds(indices: Expr, sizes: Sequence[Dim], *, node: str = "") -> relax.Call:
    """`indices`, once each row's coordinates have been checked against `sizes`."""
    return IN_BOUNDS(indices, sizes, node=node)


@IN_BOUNDS.relation
def _in_bounds_type(indices: Expr, sizes: Expr, node: str = "") -> Any:
    _weighted_type(indices, sizes)
    return indices.ty


@IN_BOUNDS.legalization
def _legalize_in_bounds(bb: relax.BlockBuilder, indices: Expr, sizes: Expr, node: str = "") -> Expr:
    return _checked(bb, indices, list(sizes), all_of(), node)


@ONE_HOT.builder
def one_hot(indices: Expr, depth: Dim, on: Expr, off: Expr) -> relax.Call:
    """A last axis of `depth` that is `on` at each index and `off` elsewhere."""
    return ONE_HOT(indices, depth, on, off)


@ONE_HOT.relation
def _one_hot_type(indices: Expr, depth: Expr, on: Expr, off: Expr) -> Any:
    for value in (on, off):
        tensor_shape(value, "each value", [0], [dtype_of(on)])
    return tensor_type([*tensor_shape(indices, "indices"), depth], dtype_of(on))


PICK.is_kernel(kernels.pick)
PAD.is_kernel(kernels.pad)
WEIGHTED_INDEX.is_kernel(kernels.weighted_index)
ONE_HOT.is_kernel(kernels.one_hot)
WINDOW.is_kernel(kernels.window)
BROADCAST.is_kernel(kernels.broadcast)
TILE.is_kernel(kernels.tile)
FROM_SCALARS.is_kernel(kernels.from_scalars)


def _patches_type(
    images: Expr, rows: Expr, columns: Expr, window: Sequence[int], **_steps: Any
) -> Any:
    batch, _, _, channels = tensor_shape(images, "images", [4])
    return tensor_type([batch, rows, columns, *window, channels], dtype_of(images))


def _bitcast_type(data: Expr, dtype: str) -> Any:
    rows, width = tensor_shape(data, "data", [2])
    bits, own = tvm.DataType(dtype).bits, tvm.DataType(dtype_of(data)).bits
    expect(static(width) == max(bits // own, 1), "a row must hold one number of the wider type")
    return tensor_type([rows, max(own // bits, 1)], dtype)


def _scattered_type(data: Expr, places: Expr, updates: Expr, how: str) -> Any:
    expected = [*tensor_shape(places, "places", [1], ["int64"]), tensor_shape(data, "data", [2])[1]]
    shape = tensor_shape(updates, "updates", [2], [dtype_of(data)])
    expect(same_shape(shape, expected) and how in scatter.UPDATES, "the updates must fit")
    return data.ty


patches = kernel_operator(
    kernels.patches, "images: Tensor, rows: Scalar, columns: Scalar", _patches_type
)
bitcast = kernel_operator(kernels.bitcast, "data: Tensor", _bitcast_type)
scatter_rows = kernel_operator(
    scatter.scatter_rows, "data: Tensor, places: Tensor, updates: Tensor", _scattered_type
)
invert_permutation = kernel_operator(
    scatter.invert_permutation,
    "places: Tensor",
    lambda x, node="": tensor_type(tensor_shape(x, "places", [1], INDEX_DTYPES), dtype_of(x)),
)
