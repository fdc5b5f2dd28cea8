"""Operators that select a data-dependent number of elements."""

from typing import Any

from tvm import relax

from ..ir.scalars import Expr, dtype_of, symbol
from ..ir.values import fields, tensor_type
from ..kernels.sparse import selection as kernels
from ..kernels.text.strings import first_equal_strings
from .checks import with_sizes
from .definition import Operator, kernel_operator
from .kernel_calls import call_kernel, emit_kernel
from .operands import INDEX_DTYPES, expect, tensor_shape

NONZERO = Operator("nonzero", "data: Tensor")
UNIQUE = Operator("unique", "data: Tensor, *text: Tensor")
FIRSTS = Operator("first_occurrences", "data: Tensor")


@NONZERO.builder
def nonzero(data: Expr, *, node: str = "") -> relax.Call:
    """The sorted COO indices, int64 `[count, rank]`, of the elements that are not zero."""
    return NONZERO(data, node=node)


@NONZERO.relation
def _nonzero_type(data: Expr, node: str = "") -> Any:
    rank = len(tensor_shape(data, "data"))
    expect(rank > 0, "data must not be a scalar")
    return tensor_type([symbol("found"), rank], "int64")


@NONZERO.legalization
def _legalize_nonzero(bb: relax.BlockBuilder, data: Expr, node: str = "") -> Expr:
    data, [count] = with_sizes(bb, data, emit_kernel(bb, kernels.count_nonzero, data), "found")
    return call_kernel(bb, kernels.nonzero, data, count)


@FIRSTS.builder
def first_occurrences(data: Expr) -> relax.Call:
    """For each element of a vector, the first position of its value."""
    return FIRSTS(data)


@FIRSTS.relation
def _firsts_type(data: Expr) -> Any:
    return tensor_type(tensor_shape(data, "data", [1]), "int64")


@FIRSTS.legalization
def _legalize_firsts(bb: relax.BlockBuilder, data: Expr) -> Expr:
    return fields(bb, emit_kernel(bb, kernels.first_occurrences, data))[1]


@UNIQUE.builder
def unique(data: Expr, index_dtype: str = "int32", *text: Expr, node: str = "") -> relax.Call:
    """The distinct values of a vector in order of appearance, and each element's place in them.
    With the bytes of a `text`, the values are its spans."""
    return UNIQUE(data, *text, index_dtype=index_dtype, node=node)


@UNIQUE.relation
def _unique_type(data: Expr, *_text: Expr, index_dtype: str, node: str = "") -> list[Any]:
    shape = tensor_shape(data, "data", [1])
    expect(index_dtype in INDEX_DTYPES, "index_dtype must be int32 or int64")
    return [tensor_type([symbol("distinct")], dtype_of(data)), tensor_type(shape, index_dtype)]


@UNIQUE.legalization
def _legalize_unique(
    bb: relax.BlockBuilder, data: Expr, *text: Expr, index_dtype: str, node: str = ""
) -> Expr:
    find = first_equal_strings if text else kernels.first_occurrences
    size, firsts = fields(bb, emit_kernel(bb, find, data, *text))
    firsts, [distinct] = with_sizes(bb, firsts, size, "distinct")
    return call_kernel(bb, kernels.unique, data, firsts, distinct, index_dtype)


drop_repeats = kernel_operator(kernels.drop_repeats, "data: Tensor", lambda data: data.ty)
