"""What a lookup is given, and what it does with that."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from ....ir.scalars import Dim
from ...dense.tables import row_width


@dataclass(frozen=True)
class Pooling:
    """What a lookup does with its entries."""

    #: sum, mean, sqrtn, max, min or prod.
    combiner: str = "sum"
    #: Whether a total weight of zero gives 0, as opposed to dividing by it.
    safe_divide: bool = True
    #: What the rows must be, as for `segment_reduce`: "sorted", "valid" or "any".
    order: str = "sorted"
    #: What an empty row gives: "zero", the "default" id with its weight, or else what it would
    #: in `segment_reduce`.
    empty: str = ""
    default_id: int = 0
    default_weight: float = 1.0
    #: Entries are left out if their id is below `min_id` or is `skip_id`, or with
    #: `positive_weights` if their weight is not above zero.
    min_id: int | None = None
    skip_id: int | None = None
    positive_weights: bool = False
    #: Which column holds the ids, when they are a matrix beside `rows`.
    id_column: int = 0
    #: Whether the table is a narrow form of float32; see `kernels.dense.tables`.
    widens: bool = False
    #: How errors name the nodes that check the rows and the ids.
    row_node: str = ""
    id_node: str = ""


@dataclass(frozen=True)
class Lookup:
    """One column. Without `rows`, the ids are a dense matrix with a row for each bag.

    `rows` is a vector or COO indices. Given `inner_shape`, all their axes but the last count as
    the row, and it holds the dense sizes after the first.
    """

    table: te.Tensor
    ids: te.Tensor
    entries: Dim
    rows: te.Tensor | None = None
    weights: te.Tensor | None = None
    inner_shape: Sequence[Dim] = ()
    pooling: Pooling = Pooling()


def result_of(lookup: Lookup, table_dtype: str, table_width: int) -> tuple[str, int]:
    """The dtype and the width of what a lookup gives."""
    if lookup.pooling.widens:
        return "float32", row_width(table_width, table_dtype)
    return table_dtype, table_width
