"""The fused embedding lookup that the lookup passes produce."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, te

from ..ir.scalars import Dim, Expr, dtype_of, plain, product, static
from ..ir.values import attributes_of, shape_of, tensor_type
from ..kernels.dense.tables import NARROW_DTYPES
from ..kernels.sparse import embedding_bag as kernels
from ..kernels.sparse.embedding_bag import Lookup, Pooling
from ..kernels.sparse.embedding_bag.columns import result_of
from .definition import Operator
from .kernel_calls import call_kernel
from .operands import INDEX_DTYPES, expect, tensor_shape

EMBEDDING_BAGS = Operator("embedding_bags", "*operands: Any")

TABLE_DTYPES = ("float16", "float32", "float64")
_TENSORS = ("table", "ids", "rows", "weights")


@dataclass(frozen=True)
class Bags:
    """One result: `count` rows, with lookups and dense tensors side by side."""

    count: Dim
    columns: Sequence[Any]

    def call(self) -> relax.Call:
        return call_for([self])


@EMBEDDING_BAGS.builder
def embedding_bags(*operands: Any, layout: str) -> relax.Call:
    """Pools rows of tables into bags, for many columns at once. The passes write its `layout`."""
    return EMBEDDING_BAGS(*operands, layout=layout)


def call_for(results: Sequence[Bags]) -> relax.Call:
    """The call that gives these results. Its operands are each distinct tensor and scalar once, and
    its `layout` refers to them."""
    operands: list[Any] = []
    places: dict[Any, int] = {}

    def place(operand: Any) -> int:
        key = ("number", operand) if isinstance(operand, int) else operand
        if key not in places:
            places[key] = len(operands)
            operands.append(operand)
        return places[key]

    def encode(column: Any) -> Any:
        if not isinstance(column, Lookup):
            return place(column)
        defaults = dataclasses.asdict(Pooling())
        return {
            **{name: place(x) for name in _TENSORS if (x := getattr(column, name)) is not None},
            "entries": place(column.entries),
            "inner_shape": list(map(place, column.inner_shape)),
            "pooling": {
                k: v for k, v in dataclasses.asdict(column.pooling).items() if v != defaults[k]
            },
        }

    layout = [[place(bags.count), list(map(encode, bags.columns))] for bags in results]
    return embedding_bags(*operands, layout=json.dumps(layout))


def _decode(operands: Sequence[Any], layout: str) -> list[Bags]:
    operands = [plain(operand) for operand in operands]

    def decode(column: Any) -> Any:
        if isinstance(column, int):
            return operands[column]
        return Lookup(
            **{name: operands[column[name]] for name in (*_TENSORS, "entries") if name in column},
            inner_shape=[operands[place] for place in column["inner_shape"]],
            pooling=Pooling(**column["pooling"]),
        )

    return [
        Bags(operands[count], list(map(decode, columns))) for count, columns in json.loads(layout)
    ]


def bags_of(call: relax.Call) -> list[Bags]:
    return _decode(call.args, attributes_of(call)["layout"])


def _result(column: Any) -> tuple[str, int]:
    """The dtype and the width of a column."""
    is_lookup = isinstance(column, Lookup)
    if is_lookup:
        dtypes = NARROW_DTYPES if column.pooling.widens else TABLE_DTYPES
        rows, width = tensor_shape(column.table, "a table", [2], dtypes)
        tensor_shape(column.ids, "ids", [1, 2], INDEX_DTYPES)
        expect(static(rows) != 0, "a table must not be empty")
    else:
        width = product(shape_of(column)[1:])
    expect((static(width) or 0) > 0, "each width must be static and not zero")
    if is_lookup:
        return result_of(column, dtype_of(column.table), int(width))
    return dtype_of(column), int(width)


@EMBEDDING_BAGS.relation
def _relation(*operands: Expr, layout: str) -> list[Any]:
    types = []
    for bags in _decode(operands, layout):
        dtypes, widths = zip(*map(_result, bags.columns), strict=True)
        types.append(tensor_type([bags.count, sum(widths)], dtypes[0]))
    return types


@EMBEDDING_BAGS.legalization
def _legalize(bb: relax.BlockBuilder, *operands: Expr, layout: str) -> Expr:
    def embedding_bags(*tensors: Any) -> list[te.Tensor]:
        return kernels.embedding_bags([(b.count, b.columns) for b in _decode(tensors, layout)])

    return call_kernel(bb, embedding_bags, *operands)
