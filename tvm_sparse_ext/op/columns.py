"""The concatenation of narrow columns and of plain lookups, which `JoinColumns` makes."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from ..ir.scalars import Dim, Expr
from ..ir.values import attributes_of, tensor_type
from ..kernels.dense import columns as kernels
from ..kernels.dense.columns import Column
from .definition import Operator
from .kernel_calls import call_kernel

JOIN_COLUMNS = Operator("join_columns", "rows: Scalar, *tensors: Tensor")

Layout = Sequence[Sequence[int]]
"""For each column, the places of its source and of its ids or -1, its count and its width."""


@JOIN_COLUMNS.builder
def join_columns(
    rows: Dim, *tensors: Expr, layout: Layout, nodes: Sequence[str], dtype: str
) -> relax.Call:
    """A matrix of `rows` with columns side by side. The passes write its `layout`."""
    return JOIN_COLUMNS(rows, *tensors, layout=layout, nodes=nodes, dtype=dtype)


def call_for(columns: Sequence[Column], rows: Dim, dtype: str) -> relax.Call:
    tensors = dict.fromkeys(x for column in columns for x in column[:2] if x is not None)
    places = {None: -1} | {x: place for place, x in enumerate(tensors)}
    layout = [[places[x.source], places[x.ids], x.runs, x.width] for x in columns]
    return join_columns(rows, *tensors, layout=layout, nodes=[x.node for x in columns], dtype=dtype)


def _decode(tensors: Sequence[Any], layout: Layout, nodes: Sequence[str]) -> list[Column]:
    return [
        Column(tensors[source], None if ids < 0 else tensors[ids], count, width, node)
        for (source, ids, count, width), node in zip(layout, nodes, strict=True)
    ]


def columns_of(call: relax.Call) -> list[Column]:
    attributes = attributes_of(call)
    return _decode(call.args[1:], attributes["layout"], attributes["nodes"])


@JOIN_COLUMNS.relation
def _relation(rows: Expr, *_tensors: Expr, layout: Layout, nodes: Any, dtype: str) -> Any:
    return tensor_type([rows, sum(count * width for *_, count, width in layout)], dtype)


@JOIN_COLUMNS.legalization
def _legalize(
    bb: relax.BlockBuilder, *operands: Expr, layout: Layout, nodes: Sequence[str], dtype: str
) -> Expr:
    def join_columns(rows: Dim, *tensors: Any) -> Any:
        return kernels.join_columns(_decode(tensors, layout, nodes), rows, dtype)

    return call_kernel(bb, join_columns, *operands)
