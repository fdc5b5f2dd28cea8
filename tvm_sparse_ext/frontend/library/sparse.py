"""Sparse tensors as triples of values."""

from typing import Any, NamedTuple

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import Dim, static
from ...op.operands import expect
from ...op.reshape import countable
from ..context import Context
from ..values import Value
from .indexing import gather
from .shapes import vector

SPARSE_RANKS = {0: 2, 1: 1, 2: 1}


class Sparse(NamedTuple):
    indices: Value
    values: Value
    shape: list[Dim]

    def outputs(self) -> list[Value]:
        return [self.indices, self.values, vector(self.shape)]


def sparse(c: Context, indices: Value, values: Value, shape: Value) -> Sparse:
    """The three operands of a sparse tensor, checked to belong together."""
    expect(
        [x.rank for x in (indices, values, shape)] == [2, 1, 1],
        "a sparse tensor needs a matrix and two vectors",
    )
    rank = static(shape.shape[0]) or static(indices.shape[1])
    if rank is None:
        raise UnsupportedOpError("on a sparse tensor whose rank is not static")
    shape = c.with_shape(shape, [rank], "the dense shape")
    c.require(*countable(c.sizes(shape)))
    c.note_sizes(c.sizes(shape))
    indices = c.with_shape(indices, [indices.shape[0], rank], "the indices")
    return Sparse(indices, c.with_shape(values, indices.shape[:1], "the values"), c.sizes(shape))


def require_in_bounds(c: Context, x: Sparse) -> None:
    c.tokens.append(c.tensor(c.apply(op.in_bounds, x.indices, x.shape, node=c.node)))


def take(c: Context, x: Sparse, entries: Value) -> Sparse:
    return Sparse(gather(c, x.indices, entries), gather(c, x.values, entries), x.shape)


def reorder(c: Context, x: Sparse) -> Sparse:
    return take(c, x, c.apply(op.sort_order, x.indices))


def shape_operand(c: Context, shape: Value, dtype: str = "int64") -> Any:
    """The sizes on the host, or the tensor itself when even their number is open."""
    expect(shape.rank == 1 and shape.dtype == dtype, f"a shape must be a vector of {dtype}")
    return c.sizes(shape) if shape.fits_on_host else shape


def sparse_fill_empty_rows(
    c: Context, indices: Value, values: Value, shape: Value, default: Value
) -> list[Value]:
    sizes = shape_operand(c, shape)
    if isinstance(sizes, list) and sizes:
        sizes[:1] = c.new_shape(sizes[:1])
    filled, new_values, empty, reverse_map = c.apply(
        op.sparse_fill_empty_rows, indices, values, sizes, default, node=c.node
    )
    # Ids and their weights are filled apart, and must still be known to be as many.
    filled = c.shared(("filled", indices, shape), lambda: filled)
    filled.covered_rows = empty.shape[0]
    return [filled, c.relabel(new_values, filled.shape[:1]), empty, reverse_map]
