"""Run-time checks. Each gives a token, which `after` ties to a value so that no pass drops it."""

import math
from collections.abc import Sequence

from tvm import relax, te

from ..ir.relax_workarounds import GET_ITEM
from ..ir.scalars import (
    Dim,
    Expr,
    all_of,
    as_expr,
    const,
    describe,
    equal,
    is_true,
    maximum,
    product,
    static,
)
from ..ir.values import read_sizes, tensor_type
from ..ir.workarounds import product_fits
from ..kernels.dense import checks as kernels
from ..kernels.language.messages import Requirement, split_message
from .definition import Operator
from .kernel_calls import call_kernel
from .operands import tensor_shape
from .traits import Trait

CHECK_SIZES = Operator("check_sizes", "conditions: Tuple, numbers: Tuple")
CHECK_ALL = Operator("check_all", "conditions: Tensor")
AFTER = Operator("after", "value: Any, *earlier: Any", Trait.VIEW)

_MOST_ELEMENTS = 2**59  # the size in bytes must not overflow either


@CHECK_SIZES.builder
def check_sizes(
    conditions: Sequence[Expr], numbers: Sequence[Sequence[Dim]], texts: Sequence[Sequence[str]]
) -> relax.Call:
    """Raises InvalidInputError for the first of the scalar `conditions` that is false.

    Its message is its `texts` with its `numbers` between them.
    """
    return CHECK_SIZES(conditions, numbers, texts=texts)


@CHECK_SIZES.relation
def _check_sizes_type(*_operands: Expr, texts: object) -> relax.TensorType:
    return tensor_type([], "bool")


@CHECK_SIZES.legalization
def _legalize_check_sizes(
    bb: relax.BlockBuilder, conditions: Expr, numbers: Expr, texts: Sequence[Sequence[str]]
) -> Expr:
    def check(conditions: list[Expr], numbers: list[list[Expr]]) -> te.Tensor:
        messages = [
            [words[0], *(piece for pair in zip(values, words[1:], strict=True) for piece in pair)]
            for words, values in zip(texts, numbers, strict=True)
        ]
        return kernels.check_sizes(list(map(Requirement, conditions, messages)))

    return call_kernel(bb, check, list(conditions), [list(group) for group in numbers])


@CHECK_ALL.builder
def check_all(conditions: Expr, message: str) -> relax.Call:
    """Raises InvalidInputError with `message` unless every element of `conditions` is true."""
    return CHECK_ALL(conditions, message=message)


@CHECK_ALL.relation
def _check_all_type(conditions: Expr, message: str) -> relax.TensorType:
    tensor_shape(conditions, "conditions", dtypes=["bool"])
    return tensor_type([], "bool")


@CHECK_ALL.legalization
def _legalize_check_all(bb: relax.BlockBuilder, conditions: Expr, message: str) -> Expr:
    return call_kernel(bb, kernels.check_all, conditions, message)


@AFTER.builder
def after(value: Expr, *earlier: Expr) -> relax.Call:
    """`value`, once the `earlier` values have been computed."""
    return AFTER(value, *earlier)


@AFTER.relation
def _after_type(value: Expr, *_earlier: Expr) -> relax.TensorType:
    return value.ty


@AFTER.legalization
def _legalize_after(bb: relax.BlockBuilder, value: Expr, *earlier: Expr) -> Expr:
    # StaticPlanBlockMemory cannot see that the result is `value`, and would reuse its storage.
    # It leaves alone whatever an operator reads.
    if isinstance(value.ty, relax.TensorType):
        earlier = (*earlier, bb.emit(relax.op.shape_of(value)))
    both = relax.Tuple([value, *earlier])
    return relax.call_pure_packed(GET_ITEM, both, const(0), ty_args=value.ty)


def check_requirements(requirements: Sequence[Requirement], node: str = "") -> relax.Call | None:
    """A `check_sizes` of the requirements that can fail, if there are any."""
    conditions, numbers, texts = [], [], []
    for condition, message in requirements:
        if is_true(condition):
            continue
        words, values = split_message([f"{node}: " if node else "", *message])
        conditions.append(condition)
        numbers.append(values)
        texts.append(list(map(str, words)))
    return check_sizes(conditions, numbers, texts) if conditions else None


def require(
    bb: relax.BlockBuilder, value: Expr, requirements: Sequence[Requirement], node: str
) -> Expr:
    """`value`, once the requirements have been checked."""
    check = check_requirements(requirements, node)
    return value if check is None else bb.emit(after(value, bb.emit(check)))


def with_sizes(
    bb: relax.BlockBuilder, value: Expr, vector: Expr, name: str
) -> tuple[Expr, list[Dim]]:
    """`value` once the elements of `vector` have been read, and those elements."""
    sizes, binding = read_sizes(bb, vector, name)
    return (value if binding is None else bb.emit(after(value, binding))), sizes


def valid_shape(shape: Sequence[Dim]) -> Requirement:
    """The requirement that a tensor of this shape can exist."""
    most = _MOST_ELEMENTS // math.prod(max(static(size) or 1, 1) for size in shape)
    open_sizes = [maximum(size, 1) for size in shape if static(size) is None]
    fits = [product_fits(size, 1, most) for size in open_sizes[:1]]
    fits += [product_fits(product(open_sizes[:i]), n, most) for i, n in enumerate(open_sizes) if i]
    condition = all_of(*(as_expr(size) >= 0 for size in shape), most > 0, *fits)
    return Requirement(condition, ["the shape ", *describe(shape), " is negative or too large"])


def equal_shapes(what: str, shape: Sequence[Dim], expected: Sequence[Dim]) -> Requirement:
    condition = all_of(len(shape) == len(expected), *map(equal, shape, expected))
    message = [f"{what} must have shape ", *describe(expected), ", not ", *describe(shape)]
    return Requirement(condition, message)
