"""TE and TIR computes, usable without Relax. These are the core operators."""

from .core import (
    filled_entries,
    matrix_set_diag,
    sparse_fill_empty_rows,
    sparse_reshape,
    sparse_to_dense,
)

__all__ = [
    "filled_entries",
    "matrix_set_diag",
    "sparse_fill_empty_rows",
    "sparse_reshape",
    "sparse_to_dense",
]
