"""Running sums, row partitions, and taking tensors apart by label and together again."""

import itertools
from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..ir.relax_workarounds import opaque_shape
from ..ir.scalars import Dim, Expr, dtype_of, same_shape, symbol
from ..ir.values import fields, shape_of, tensor_type
from ..kernels.dense import sequences as kernels
from .checks import after, with_sizes
from .definition import Operator, kernel_operator
from .dense import reduce
from .indexing import pick, window
from .kernel_calls import emit_kernel
from .operands import INDEX_DTYPES, as_tensor, expect, tensor_shape
from .to_dense import sparse_to_dense
from .traits import Trait

IOTA = Operator("iota", "count: Scalar")
CUMSUM = Operator("cumsum", "data: Tensor", Trait.FOLDS)
ROW_IDS = Operator("row_ids", "splits: Tensor, count: Scalar")
PARTITION = Operator("partition", "labels: Tensor")
STITCH = Operator("stitch", "indices: Tuple, data: Tuple")


@IOTA.builder
def iota(count: Dim) -> relax.Call:
    """0, 1, ... up to `count`, as int64."""
    return IOTA(count)


@IOTA.relation
def _iota_type(count: Expr) -> Any:
    return tensor_type([count], "int64")


@CUMSUM.builder
def cumsum(
    data: Expr,
    axis: int = 0,
    exclusive: bool = False,
    reverse: bool = False,
    multiplies: bool = False,
) -> relax.Call:
    """Running sums along `axis`, or products."""
    return CUMSUM(
        data, axis=axis, exclusive=exclusive, reverse=reverse, multiplies=multiplies or None
    )


@CUMSUM.relation
def _cumsum_type(data: Expr, axis: int, **_attributes: bool) -> Any:
    expect(0 <= axis < len(tensor_shape(data, "data")), f"axis {axis} is out of range")
    return data.ty


@ROW_IDS.builder
def row_ids(splits: Expr, count: Dim, *, node: str = "") -> relax.Call:
    """The row of each of `count` items. The `splits` must rise from 0 to `count`."""
    return ROW_IDS(splits, count, node=node)


@ROW_IDS.relation
def _row_ids_type(splits: Expr, count: Expr, node: str = "") -> Any:
    tensor_shape(splits, "the row splits", [1], INDEX_DTYPES)
    return tensor_type([count], "int64")


IOTA.is_kernel(kernels.iota)
CUMSUM.is_kernel(kernels.cumsum)
ROW_IDS.is_kernel(kernels.row_ids)


def _runs_type(lengths: Expr) -> list[Any]:
    [count] = tensor_shape(lengths, "lengths", [1], ["int64"])
    return [tensor_type([count + 1], "int64"), tensor_type([2], "int64")]


count_runs = kernel_operator(kernels.count_runs, "lengths: Tensor", _runs_type)
run_indices = kernel_operator(
    kernels.run_indices, "splits: Tensor, count: Scalar", lambda _, n: tensor_type([n, 2], "int64")
)


@PARTITION.builder
def partition(labels: Expr, groups: int, *, node: str = "") -> relax.Call:
    """For each group, the positions that have its label. Labels must be in `[0, groups)`."""
    return PARTITION(labels, groups=groups, node=node)


@PARTITION.relation
def _partition_type(labels: Expr, groups: int, node: str = "") -> list[Any]:
    tensor_shape(labels, "labels", [1], INDEX_DTYPES)
    return [tensor_type([symbol("members")], "int64") for _ in range(groups)]


@PARTITION.legalization
def _legalize_partition(bb: relax.BlockBuilder, labels: Expr, groups: int, node: str = "") -> Expr:
    bounds, order = fields(bb, emit_kernel(bb, kernels.group_labels, labels, groups, node))
    order, starts = with_sizes(bb, order, bounds, "start")
    sizes = [symbol("members") for _ in range(groups)]
    lengths = bb.emit(opaque_shape([end - start for start, end in itertools.pairwise(starts)]))
    order = bb.emit(after(order, bb.match_cast(lengths, relax.ShapeType(sizes))))
    members = [
        window(order, [start], [size], [1]) for start, size in zip(starts, sizes, strict=False)
    ]
    return relax.Tuple(members) if groups > 1 else members[0]


@STITCH.builder
def stitch(indices: Sequence[Expr], data: Sequence[Expr], *, node: str = "") -> relax.Call:
    """Puts row `j` of each of `data` at row `indices[j]` of the result. The last wins, and a row
    that nothing names is zero."""
    return STITCH(indices, data, node=node)


@STITCH.relation
def _stitch_type(indices: Expr, data: Expr, node: str = "") -> Any:
    first = data.fields[0]
    for places, rows in zip(indices.fields, data.fields, strict=True):
        expected = [*tensor_shape(places, "indices", [1], ["int32"]), *shape_of(first)[1:]]
        expect(
            same_shape(tensor_shape(rows, "data", (), [dtype_of(first)]), expected),
            "the shapes differ",
        )
    return tensor_type([symbol("rows"), *shape_of(first)[1:]], dtype_of(first))


@STITCH.legalization
def _legalize_stitch(bb: relax.BlockBuilder, indices: Expr, data: Expr, node: str = "") -> Expr:
    places, rows = (
        bb.emit(relax.op.concat(x)) if len(x) > 1 else x.fields[0] for x in (indices, data)
    )
    highest = relax.op.maximum(reduce(places, combiner="max", axes=[0]), as_tensor(-1, "int32"))
    count = bb.emit(relax.op.reshape(highest.astype("int64") + as_tensor(1, "int64"), [1]))
    sources = sparse_to_dense(
        places, count, bb.emit(iota(shape_of(places)[0])), -1, False, node=node
    )
    return pick(rows, sources, as_tensor(0, dtype_of(rows)))
