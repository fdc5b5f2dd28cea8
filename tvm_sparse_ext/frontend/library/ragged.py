"""The levels of ragged tensors."""

import numpy as np

from ... import op
from ...ir.scalars import Dim, as_expr, maximum
from ...op.operands import expect
from ..context import Context
from ..values import Value
from .arithmetic import cast, compute, with_number
from .indexing import gather
from .reductions import reduce
from .shapes import concatenate, iota, window


class Rows:
    """One level of a ragged tensor. Its splits are checked to partition `items`."""

    def __init__(self, c: Context, splits: Value, items: Dim) -> None:
        expect(splits.rank == 1, "the row splits must be a vector")
        self.c, self.splits = c, cast(c, splits, DstT="int64")
        c.require(as_expr(splits.shape[0]) > 0, ["the row splits must not be empty"])
        self.count = c.name_size(splits.shape[0] - 1)
        self.ids = c.shared(
            ("row ids", splits, items), lambda: c.apply(op.row_ids, splits, items, node=c.node)
        )
        c.tokens.append(c.tensor(self.ids))

    def columns(self) -> Value:
        """The place of each item in its row."""
        return compute(
            self.c, "Sub", iota(self.c, self.ids.shape[0]), gather(self.c, self.splits, self.ids)
        )

    def bounds(self) -> list[Value]:
        """Where each row starts, and its length."""
        starts, ends = (window(self.c, self.splits, [first], [self.count]) for first in (0, 1))
        return [starts, compute(self.c, "Sub", ends, starts)]

    def longest(self) -> Dim:
        c = self.c
        return c.name_size(
            c.size(with_number(c, "Maximum", reduce(c, self.bounds()[1], "max", [0]), 0))
        )


def rows_of_lengths(c: Context, lengths: Value) -> Rows:
    zero = Value.of_array(np.zeros(1, "int64"))
    splits = concatenate(c, [zero, c.apply(op.cumsum, lengths)], 0)
    [items] = c.new_shape(c.sizes(window(c, splits, lengths.shape, [1])))
    return Rows(c, splits, items)


class Runs:
    """Rows whose lengths a kernel has counted, so that they need no check."""

    def __init__(self, c: Context, lengths: Value) -> None:
        self.c, self.count = c, c.name_size(lengths.size)
        self.splits, sizes = c.apply(op.count_runs, c.reshape(lengths, [self.count]))
        self.total, self.longest = map(c.name_size, c.sizes(sizes))

    def indices(self) -> Value:
        """The row and the column of each item."""
        return self.c.apply(op.run_indices, self.splits, self.total)


def splits_of_ids(c: Context, ids: Value, rows: Dim, what: str = "row ids") -> Value:
    """The row splits, for ids that must be sorted."""
    c.require_all(compute(c, "LessEqual", *neighbours(c, ids)), f"the {what} must be sorted")
    bounds = c.reshape(cast(c, ids, DstT="int64"), [1, *ids.shape])
    wanted = iota(c, c.name_size(rows + 1))
    found = c.apply(op.search_sorted, bounds, c.reshape(wanted, [1, *wanted.shape]), False)
    return c.reshape(found, wanted.shape)


def neighbours(c: Context, x: Value) -> list[Value]:
    """A vector without its last element, and without its first."""
    return [window(c, x, [first], [maximum(x.shape[0] - 1, 0)]) for first in (0, 1)]
