"""The matrix product that the tuned CPU pipeline turns `matmul` into."""

from typing import Any

from tvm import relax

from ..kernels import matmul as kernels
from ..relax_utils import tensor_type
from ..tir_utils import Dim, Expr, dtype_of, same, same_shape, simplify
from .definition import Operator
from .kernel_calls import call_kernel
from .operands import expect, tensor_shape

PACK_PANELS = Operator("pack_panels")
PACKED_MATMUL = Operator("packed_matmul")


@PACK_PANELS.builder
def pack_panels(matrix: Expr, width: int) -> relax.Call:
    """Cuts `[..., depth, columns]` into `[..., panels, depth, width]`, padded with zeros."""
    return PACK_PANELS(matrix, width=width)


@PACK_PANELS.relation
def _panels_type(matrix: Expr, width: int) -> Any:
    shape = tensor_shape(matrix, "matrix")
    expect(len(shape) >= 2, "matrix must have rank 2 or more")
    panels = simplify((shape[-1] + width - 1) // width)
    return tensor_type([*shape[:-2], panels, shape[-2], width], dtype_of(matrix))


@PACK_PANELS.legalization
def _legalize_panels(bb: relax.BlockBuilder, matrix: Expr, width: int) -> Expr:
    return call_kernel(bb, kernels.pack_panels, matrix, width)


@PACKED_MATMUL.builder
def packed_matmul(
    left: Expr, panels: Expr, columns: Dim, bias: Expr | None = None, *, activation: str = ""
) -> relax.Call:
    """`activation(left @ right + bias)` on a CPU, given the `pack_panels` of `right`."""
    optional = [] if bias is None else [bias]
    return PACKED_MATMUL(left, panels, columns, *optional, activation=activation)


@PACKED_MATMUL.relation
def _matmul_type(left: Expr, panels: Expr, columns: Expr, *bias: Expr, activation: str = "") -> Any:
    dtypes = [dtype_of(left)]
    shape, packed = tensor_shape(left, "left"), tensor_shape(panels, "panels", (), dtypes)
    expect(len(packed) == 3 or same_shape(packed[:-3], shape[:-2]), "the batch axes must be equal")
    expect(same(shape[-1], packed[-2]), "the depths must be equal")
    for vector in bias:
        expect(same_shape(tensor_shape(vector, "bias", [1], dtypes), [columns]), "bias must fit")
    expect(
        not activation or activation in kernels.ACTIVATIONS, f"unknown activation {activation!r}"
    )
    return tensor_type([*shape[:-1], columns], dtypes[0])


@PACKED_MATMUL.legalization
def _legalize_matmul(bb: relax.BlockBuilder, *operands: Expr, activation: str = "") -> Expr:
    return call_kernel(bb, kernels.packed_matmul, *operands, activation=activation)
