"""The CTC decoders and the set operations. Each writes runs with gaps between them, and counts."""

from typing import Any

from ..ir.scalars import Expr, dtype_of, same_shape
from ..ir.values import tensor_type
from ..kernels.sparse import ctc, sets
from .definition import kernel_operator
from .operands import INDEX_DTYPES, expect, tensor_shape


def _decoded_type(
    logits: Expr, lengths: Expr, *_blank: Expr, paths: int = 1, **_options: Any
) -> list[Any]:
    steps, batch, _ = tensor_shape(logits, "the logits", [3], ["float32", "float64"])
    expect(
        same_shape(tensor_shape(lengths, "lengths", [1], INDEX_DTYPES), [batch]), "lengths must fit"
    )
    shapes = [paths, batch, steps], [paths, batch], [batch, paths]
    return list(map(tensor_type, shapes, ("int64", "int64", dtype_of(logits))))


def _combined_type(
    values: Expr, splits: Expr, groups: Expr, *_data: Expr, operation: str
) -> list[Any]:
    tensor_shape(values, "values", [1], ["int64"])
    tensor_shape(splits, "splits", [1], ["int64"])
    expect(operation in sets.OPERATIONS, f"there is no set operation {operation!r}")
    return [values.ty, tensor_type([groups], "int64")]


ctc_greedy = kernel_operator(
    ctc.ctc_greedy, "logits: Tensor, lengths: Tensor, blank: Scalar", _decoded_type
)
ctc_beam_search = kernel_operator(
    ctc.ctc_beam_search, "logits: Tensor, lengths: Tensor", _decoded_type
)
combine_sets = kernel_operator(
    sets.combine_sets,
    "values: Tensor, splits: Tensor, groups: Scalar, *data: Tensor",
    _combined_type,
)
