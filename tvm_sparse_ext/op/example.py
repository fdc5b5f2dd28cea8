"""The stages of parsing tf.train.Example records. The later ones rely on the first's results."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr
from ..ir.values import shape_of, tensor_type
from ..kernels.text import example as kernels
from .definition import Operator
from .strings import strings_shape

LOCATE_FEATURES = Operator(
    "locate_features", "data: Tensor, records: Tensor, table: Tuple, rules: Tensor"
)
SPARSE_FEATURE = Operator(
    "sparse_feature", "data: Tensor, spans: Tensor, starts: Tensor, place: Tensor, count: Scalar"
)
DENSE_FEATURE = Operator(
    "dense_feature", "data: Tensor, spans: Tensor, place: Tensor, default: Tensor, width: Scalar"
)


STEPS = kernels.STEPS


def feature_rule(dtype: str, length: int | None, required: bool) -> list[int]:
    """A feature's row of the `rules` for `locate_features`. `length` is None for a sparse feature,
    and negative where any multiple will do."""
    return [kernels.KINDS.get(dtype, 0), length or 0, (length is not None) + required]


@LOCATE_FEATURES.builder
def locate_features(
    data: Expr,
    records: Expr,
    table: Sequence[Expr],
    rules: Expr,
    demands: Sequence[str],
    *,
    part: str = "example",
    node: str = "",
) -> relax.Call:
    """Checks the records, and gives the spans, starts and sizes of the features.

    `table` holds their names, as for `find_keys`. Each has a row from `feature_rule`, and a
    demand, which is what to say of a record that breaks it.
    """
    return LOCATE_FEATURES(data, records, table, rules, demands=demands, part=part, node=node)


@LOCATE_FEATURES.relation
def _locate_type(
    data: Expr, records: Expr, *_tables: Expr, demands: Sequence[str], **_options: str
) -> list[Any]:
    [batch] = strings_shape(data, records)
    width = len(demands)
    return [tensor_type(s, "int64") for s in ([width, batch], [width * batch + 1], [2 * width])]


@SPARSE_FEATURE.builder
def sparse_feature(
    data: Expr, spans: Expr, starts: Expr, place: Expr, count: Dim, dtype: str
) -> relax.Call:
    """The indices and the `count` values of one feature."""
    return SPARSE_FEATURE(data, spans, starts, place, count, dtype=dtype)


@SPARSE_FEATURE.relation
def _sparse_type(*operands: Expr, dtype: str) -> list[Any]:
    count = operands[-1]
    return [tensor_type([count, 2], "int64"), tensor_type([count], kernels.stored_dtype(dtype))]


@DENSE_FEATURE.builder
def dense_feature(
    data: Expr, spans: Expr, place: Expr, default: Expr, width: Dim, dtype: str
) -> relax.Call:
    """One feature as a matrix with a row for each record."""
    return DENSE_FEATURE(data, spans, place, default, width, dtype=dtype)


@DENSE_FEATURE.relation
def _dense_type(_data: Expr, spans: Expr, *operands: Expr, dtype: str) -> Any:
    return tensor_type([shape_of(spans)[1], operands[-1]], kernels.stored_dtype(dtype))


LOCATE_FEATURES.is_kernel(kernels.locate_features)
SPARSE_FEATURE.is_kernel(kernels.sparse_feature)
DENSE_FEATURE.is_kernel(kernels.dense_feature)
