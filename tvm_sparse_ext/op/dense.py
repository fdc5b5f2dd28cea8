"""Dense operators whose stock forms differ from TensorFlow on NaN, empty or rounding cases."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr, dtype_of, same, static
from ..ir.values import shape_of, tensor_type
from ..kernels.dense import arithmetic as kernels
from ..kernels.language.scalar import FUNCTIONS, result_dtype
from .definition import Operator
from .kernel_calls import call_kernel
from .operands import expect, tensor_shape
from .traits import Trait

ELEMENTWISE = Operator("elementwise", "*operands: Tensor", Trait.ELEMENTWISE | Trait.FOLDS)
REDUCE = Operator("reduce", "data: Tensor", Trait.FOLDS)


@ELEMENTWISE.builder
def elementwise(*operands: Expr, function: str) -> relax.Call:
    """Applies a function of `kernels.language.scalar`. Only sizes that are statically 1
    broadcast."""
    return ELEMENTWISE(*operands, function=function)


def _common_shape(operands: Sequence[Expr]) -> list[Dim]:
    shapes = [tensor_shape(x, "each operand", dtypes=[dtype_of(operands[0])]) for x in operands]
    common: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            if static(common[axis]) == 1:
                common[axis] = size
            expect(static(size) == 1 or same(size, common[axis]), "the shapes must broadcast")
    return common


@ELEMENTWISE.relation
def _elementwise_type(*operands: Expr, function: str) -> Any:
    expect(function in FUNCTIONS, f"there is no function {function!r}")
    return tensor_type(_common_shape(operands), result_dtype(function, dtype_of(operands[0])))


@ELEMENTWISE.legalization
def _legalize_elementwise(bb: relax.BlockBuilder, *operands: Expr, function: str) -> Expr:
    shape = _common_shape(operands)
    return call_kernel(bb, kernels.elementwise, function, operands, shape, name=function)


@REDUCE.builder
def reduce(data: Expr, *, combiner: str, axes: Sequence[int]) -> relax.Call:
    """Combines `axes` away with sum, mean, prod, max, min, all or any."""
    return REDUCE(data, combiner=combiner, axes=sorted(axes))


@REDUCE.relation
def _reduce_type(data: Expr, combiner: str, axes: Sequence[int]) -> Any:
    shape = tensor_shape(data, "data")
    expect(combiner in kernels.COMBINERS, f"there is no combiner {combiner!r}")
    expect(bool(axes) and set(axes) <= set(range(len(shape))), f"axes {axes} are out of range")
    kept = [size for axis, size in enumerate(shape_of(data)) if axis not in axes]
    return tensor_type(kept, dtype_of(data))


@REDUCE.legalization
def _legalize_reduce(
    bb: relax.BlockBuilder, data: Expr, combiner: str, axes: Sequence[int]
) -> Expr:
    return call_kernel(bb, kernels.reduce, data, combiner, axes, name=combiner)
