"""Relax operators. Importing this package registers them, also as `R.sparse` in TVMScript."""

from .checks import after, check_all, check_sizes
from .definition import emit
from .dense import elementwise, reduce
from .diagonal import matrix_set_diag
from .embedding_bag import embedding_bags
from .fill_empty_rows import sparse_fill_empty_rows
from .indexing import broadcast, copy, from_scalars, gather, gather_nd, tile, window
from .matmul import pack_panels, packed_matmul
from .reshape import sparse_reshape
from .segment import segment_count, segment_reduce
from .selection import nonzero, unique
from .to_dense import sparse_to_dense

__all__ = [
    "after",
    "broadcast",
    "check_all",
    "check_sizes",
    "copy",
    "elementwise",
    "embedding_bags",
    "emit",
    "from_scalars",
    "gather",
    "gather_nd",
    "matrix_set_diag",
    "nonzero",
    "pack_panels",
    "packed_matmul",
    "reduce",
    "segment_count",
    "segment_reduce",
    "sparse_fill_empty_rows",
    "sparse_reshape",
    "sparse_to_dense",
    "tile",
    "unique",
    "window",
]
