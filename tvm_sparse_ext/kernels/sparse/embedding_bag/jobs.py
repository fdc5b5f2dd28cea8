"""The table that describes each column to the code of its kind."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum

import tvm
from tvm import te, tirx

from ....ir.scalars import (
    Buffer,
    Expr,
    all_of,
    any_of,
    as_index,
    const,
    equal,
    maximum,
    negate,
    outside,
    product,
    ravel,
    static,
)
from ....ir.workarounds import signed
from ...language import scalar
from ...language.primitives import Job, Primitives
from .columns import Lookup, Pooling, result_of

_CACHED_TABLE_BYTES = 1 << 20


class Field(IntEnum):
    """The columns of the job table after those of `Job`."""

    OUT = len(Job)
    OUT_STRIDE = OUT + 1
    TABLE = OUT + 2
    VOCABULARY = OUT + 3
    DEFAULT_ID = OUT + 4
    IDS = OUT + 5
    ROWS = OUT + 6
    WEIGHTS = OUT + 7
    #: The entries that the lookup is given, and the lengths of its ids and weights.
    GIVEN = OUT + 8
    ID_COUNT = OUT + 9
    WEIGHT_COUNT = OUT + 10
    #: The start of each message, up to its first number.
    ROW_TEXT = OUT + 11
    ID_TEXT = OUT + 12
    ORDER_TEXT = OUT + 13
    #: The bits of a float64. As a constant, TVM would fold a weight of 0 times NaN to 0.
    DEFAULT_WEIGHT = OUT + 14
    INNER_SHAPE = OUT + 15


@dataclass(frozen=True)
class Layout:
    """All that the code which reads a column's entries depends on."""

    id_dtype: str
    id_stride: int
    row_dtype: str | None
    row_stride: int
    inner_rank: int
    weight_dtype: str | None
    order: str
    min_id: int | None
    skip_id: int | None
    positive_weights: bool

    @property
    def copy_words(self) -> int:
        """The words that each entry takes in a sorted copy."""
        return self.id_stride + self.row_stride + 1


@dataclass(frozen=True)
class Kind:
    """All that a column's code depends on. Without a layout it is a dense operand to copy."""

    dtype: str
    width: int
    layout: Layout | None = None
    pooling: Pooling = field(default_factory=Pooling)
    prefetch: bool = False
    table_dtype: str = ""


def kind_of(column: Lookup | te.Tensor) -> Kind:
    if not isinstance(column, Lookup):
        return Kind(str(column.dtype), int(product(column.shape[1:])))
    rows, ids, p = column.rows, column.ids, column.pooling
    layout = Layout(
        str(ids.dtype),
        1 if rows is None else int(product(ids.shape[1:])),
        None if rows is None else str(rows.dtype),
        0 if rows is None else int(product(rows.shape[1:])),
        len(column.inner_shape),
        None if column.weights is None else str(column.weights.dtype),
        p.order,
        p.min_id,
        p.skip_id,
        p.positive_weights,
    )
    dtype, (vocabulary, width) = str(column.table.dtype), column.table.shape
    size = (static(vocabulary) or _CACHED_TABLE_BYTES) * int(width) * tvm.DataType(dtype).itemsize
    shared = replace(p, default_id=0, default_weight=1.0, id_column=0, row_node="", id_node="")
    result = result_of(column, dtype, int(width))
    return Kind(*result, layout, shared, size > _CACHED_TABLE_BYTES, dtype)


class Entries:
    """Reads the entries of one job."""

    def __init__(self, k: Primitives, table: Buffer, job: Expr, layout: Layout) -> None:
        self.k, self.layout = k, layout
        self.field = fields_of(k, table, job)
        self.ids = array_at(k, self.field(Field.IDS), layout.id_dtype)
        self.rows: Buffer = None
        self.weights: Buffer = None
        if layout.row_dtype:
            self.rows = array_at(k, self.field(Field.ROWS), layout.row_dtype)
        if layout.weight_dtype:
            self.weights = array_at(k, self.field(Field.WEIGHTS), layout.weight_dtype)
        self.inner = [self.field(Field.INNER_SHAPE + i) for i in range(max(layout.inner_rank, 1))]

    def id(self, entry: Expr) -> Expr:
        return as_index(self.ids[entry * self.layout.id_stride])

    def weight(self, entry: Expr) -> Expr | None:
        return None if self.weights is None else self.weights[entry]

    def _index(self, entry: Expr) -> list[Expr]:
        first = entry * self.layout.row_stride
        return [as_index(self.rows[first + axis]) for axis in range(self.layout.inner_rank + 1)]

    def row(self, entry: Expr) -> Expr:
        """An entry's row as SparseReshape gives it, even for an index that is out of bounds."""
        if self.rows is None:
            return tirx.truncdiv(entry, maximum(self.inner[0], 1))
        index = self._index(entry)
        if len(index) == 1:
            return index[0]
        unsigned = [x.astype("uint64") for x in [*index, const(1), *self.inner]]
        flat = signed(ravel(unsigned[: len(index)], unsigned[len(index) :], "uint64"))
        divided = tirx.truncdiv(flat, maximum(self.inner[-1], 1))
        leading = ravel(unsigned[: len(index) - 1], unsigned[len(index) : -1], "uint64")
        sizes = [const(2**31), *self.inner]
        inside = negate(any_of(*map(outside, index, sizes), product(self.inner) >= 2**31))
        return tirx.if_then_else(inside, signed(leading), divided)

    def keeps(self, identifier: Expr, weight: Expr | None) -> Expr:
        layout = self.layout
        return all_of(
            layout.min_id is None or identifier >= layout.min_id,
            layout.skip_id is None or negate(equal(identifier, layout.skip_id)),
            weight is None or not layout.positive_weights or weight > scalar.like(0, weight),
        )


def fields_of(k: Primitives, table: Buffer, job: Expr) -> Callable[[int], Expr]:
    return lambda field: k.let(table[job, int(field)])


def array_at(k: Primitives, address: Expr, dtype: str) -> Buffer:
    """The memory at an int64 address, as a vector with no practical end."""
    return k.view(address.astype("uint64"), [2**56], dtype)
