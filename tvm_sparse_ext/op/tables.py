"""Tables of float32 that are stored narrower."""

from typing import Any

from tvm import relax

from ..ir.scalars import Expr, dtype_of, static
from ..ir.values import tensor_type
from ..kernels.dense import tables as kernels
from .definition import Operator, kernel_operator
from .dense import elementwise
from .operands import expect, tensor_shape

WIDE_TABLE = Operator("wide_table", "stored: Tensor, zero: Tensor, scale: Tensor")


@WIDE_TABLE.builder
def wide_table(stored: Expr, zero: Expr, scale: Expr) -> relax.Call:
    """`(stored - zero) * scale` in float32, for a scalar or a column each. It is never folded: it
    stands for a narrow table until `NarrowTables` gives that to the lookups."""
    return WIDE_TABLE(stored, zero, scale)


@WIDE_TABLE.relation
def _wide_type(stored: Expr, _zero: Expr, _scale: Expr) -> Any:
    return tensor_type(tensor_shape(stored, "stored", [2]), "float32")


@WIDE_TABLE.legalization
def _legalize_wide(bb: relax.BlockBuilder, stored: Expr, zero: Expr, scale: Expr) -> Expr:
    centred = bb.emit(relax.op.subtract(bb.emit(relax.op.astype(stored, "float32")), zero))
    return elementwise(centred, scale, function="multiply")


def _rows_type(rows: Expr) -> Any:
    *lead, width = tensor_shape(rows, "rows", (), kernels.NARROW_DTYPES)
    expect(static(width) is not None, "the width must be static")
    return tensor_type([*lead, kernels.row_width(int(width), dtype_of(rows))], "float32")


widen_rows = kernel_operator(kernels.widen_rows, "rows: Tensor", _rows_type)
