"""Matrix products. TVM's default pipeline leaves its own a hundred times slower on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, dtype_of, product, same, same_shape, simplify, static
from ..ir.targets import on_gpu
from ..ir.values import known_shape, shape_expr, shape_of, tensor_type
from ..kernels.dense import gpu_matmul
from ..kernels.dense import matmul as kernels
from ..kernels.dense.products import ACTIVATIONS
from ..kernels.language.long_sums import RUN
from .definition import Operator, kernel_operator
from .dense import reduce
from .indexing import broadcast
from .kernel_calls import call_kernel
from .operands import expect, tensor_shape
from .traits import Trait

_FEW_SUMS = 1024  # of one matrix, which would leave most of a GPU's tile empty

MATMUL = Operator("matmul", "left: Tensor, right: Tensor")
PACK_PANELS = Operator("pack_panels", "matrix: Tensor", Trait.FOLDS)
PACKED_MATMUL = Operator(
    "packed_matmul", "left: Tensor, panels: Tensor, columns: Scalar, *bias: Tensor"
)


@MATMUL.builder
def matmul(left: Expr, right: Expr) -> relax.Call:
    """`relax.op.matmul`, which becomes `packed_matmul` where it can."""
    return MATMUL(left, right)


def _stock_product(left: Expr, right: Expr) -> relax.Call:
    return relax.BlockBuilder().normalize(relax.op.matmul(left, right))


@MATMUL.relation
def _product_type(left: Expr, right: Expr) -> Any:
    return _stock_product(left, right).ty


@MATMUL.legalization
def _legalize_product(bb: relax.BlockBuilder, left: Expr, right: Expr) -> Expr:
    call = _stock_product(left, right)
    faster = tuned_product(bb.emit, call)
    return call if faster is None else faster


def tuned_product(emit: Callable[[Expr], Expr], call: relax.Call) -> Expr | None:
    """The call of either `matmul` in operators that suit the target, if its operands allow."""
    left, right = call.args
    if not known_shape(call.ty) or min(x.ty.ndim for x in call.args) < 2:
        return None
    (*batch, _, columns), depth = shape_of(call), shape_of(right)[-2]
    is_float = {dtype_of(x) for x in (left, right, call)} in ({"float32"}, {"float64"})
    is_empty = 0 in map(static, [*shape_of(left), *shape_of(right)])
    if not is_float or is_empty or not same(shape_of(left)[-1], depth):
        return None
    if right.ty.ndim == 2 and static(columns) == 1 and static(depth) and not on_gpu():
        # Its vectors can only run along the depth. It also fuses with its neighbours like this.
        terms = emit(relax.op.multiply(left, emit(relax.op.reshape(right, [depth]))))
        sums = emit(reduce(terms, combiner="sum", axes=[left.ty.ndim - 1]))
        return relax.op.reshape(sums, shape_expr(shape_of(call)))
    if right.ty.ndim > 2:
        left, right = (
            x
            if same_shape(shape_of(x)[:-2], batch)
            else emit(broadcast(x, [*batch, *shape_of(x)[-2:]]))
            for x in (left, right)
        )
    if on_gpu():
        return _gpu_product(emit, left, right)
    width = kernels.VectorUnit.current().panel_width(columns, dtype_of(call))
    return packed_matmul(left, emit(pack_panels(right, width)), columns)


def _gpu_product(emit: Callable[[Expr], Expr], left: Expr, right: Expr) -> Expr:
    *batch, depth, columns = shape_of(right)
    sums = static(product([shape_of(left)[-2], columns]))
    if batch and sums is not None and sums <= _FEW_SUMS and (static(depth) or RUN + 1) <= RUN:
        return small_matmul(left, right)
    if batch or static(columns) is None:
        panel = relax.op.reshape(right, shape_expr([*batch, 1, depth, columns]))
    else:
        panel = pack_panels(right, int(columns))  # through which a scale folds into weights
    return packed_matmul(left, emit(panel), columns)


small_matmul = kernel_operator(
    gpu_matmul.small_matmul, "left: Tensor, right: Tensor", _product_type
)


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
    left: Expr,
    panels: Expr,
    columns: Dim,
    bias: Expr | None = None,
    *,
    activation: str = "",
    order: Sequence[int] | None = None,
) -> relax.Call:
    """`activation(left @ right + bias)`, given the `pack_panels` of `right`: on a GPU, one
    panel. With an `order`, `left` is read as its `permute_dims` by that."""
    optional = [] if bias is None else [bias]
    return PACKED_MATMUL(left, panels, columns, *optional, activation=activation, order=order)


@PACKED_MATMUL.relation
def _matmul_type(
    left: Expr,
    panels: Expr,
    columns: Expr,
    *bias: Expr,
    activation: str = "",
    order: Sequence[int] = (),
) -> Any:
    dtypes = [dtype_of(left)]
    shape, packed = tensor_shape(left, "left"), tensor_shape(panels, "panels", (), dtypes)
    expect(sorted(order) in ([], list(range(len(shape)))), "order must have each axis once")
    shape = [shape[axis] for axis in order] or shape
    expect(len(packed) == 3 or same_shape(packed[:-3], shape[:-2]), "the batch axes must be equal")
    expect(same(shape[-1], packed[-2]), "the depths must be equal")
    for vector in bias:
        expect(same_shape(tensor_shape(vector, "bias", [1], dtypes), [columns]), "bias must fit")
    expect(not activation or activation in ACTIVATIONS, f"unknown activation {activation!r}")
    return tensor_type([*shape[:-1], columns], dtypes[0])


PACKED_MATMUL.is_kernel(kernels.packed_matmul)


def _sliding_type(left: Expr, panels: Expr, columns: Expr, count: Expr, stride: int) -> Any:
    lines, _ = tensor_shape(left, "left", [2], [dtype_of(panels)])
    return tensor_type([lines, count, columns], dtype_of(left))


sliding_matmul = kernel_operator(
    kernels.sliding_matmul,
    "left: Tensor, panels: Tensor, columns: Scalar, count: Scalar",
    _sliding_type,
)
