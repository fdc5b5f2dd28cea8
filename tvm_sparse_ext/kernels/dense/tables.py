"""Reads the rows of a table of float32 that may be stored narrower.

| stored as | holds |
|---|---|
| float16 | the numbers |
| uint16 | the bits of bfloat16, since TVM fails on vectors of that |
| uint8 | in each row its codes, and then the bytes of a float32 scale and zero |

A code stands for `(code - zero) * scale`. They share a row so that a lookup reads one stretch.
"""

from collections.abc import Callable

import numpy as np
from tvm import te, tirx

from ...ir.scalars import Buffer, Dim, Expr, as_expr, const
from ..language.builder import Builder
from ..language.stage import injective

QUANTIZED = "uint8"
NARROW_DTYPES = ("float16", "uint16", QUANTIZED)
_ROW_EXTRA = 8


def row_width(stored_width: int, stored_dtype: str) -> int:
    return stored_width - _ROW_EXTRA if stored_dtype == QUANTIZED else stored_width


def stored_width(width: int, stored_dtype: str) -> int:
    return width + _ROW_EXTRA if stored_dtype == QUANTIZED else width


def quantized_rows(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Rows of a quantised table, from a matrix of uint8 and a column each of scales and zeros."""
    ends = np.empty((len(codes), 2), "<f4")
    ends[:, :1], ends[:, 1:] = scales, zeros
    return np.concatenate([codes, ends.view(np.uint8)], 1)


def _float_at(byte: Callable[[int], Expr], start: int) -> Expr:
    """The float32 in four bytes. LLVM makes one load of them, and a GPU has no unaligned load."""
    word = as_expr(byte(start)).astype("uint32")
    for place in range(1, 4):
        word |= as_expr(byte(start + place)).astype("uint32") << const(8 * place, "uint32")
    return tirx.reinterpret("float32", word)


def _widened(stored: Expr, dtype: str) -> Expr:
    if str(stored.ty.dtype) == "uint16":
        return tirx.reinterpret("float32", stored.astype("uint32") << const(16, "uint32"))
    return stored.astype(dtype)


def _decoded(code: Expr, scale: Expr, zero: Expr) -> Expr:
    return (code.astype("int32").astype("float32") - zero) * scale


def row_reader(
    k: Builder, table: Buffer, start: Expr, width: int, dtype: str
) -> Callable[[Dim], Expr]:
    """A function from a column to its element, for the row at `start` of a flat table."""
    if str(table.dtype) != QUANTIZED:
        return lambda column: _widened(table[start + column], dtype)
    scale, zero = (
        k.cell(_float_at(lambda i: table[start + i], at)).peek() for at in (width, width + 4)
    )
    return lambda column: _decoded(table[start + column], scale, zero)


def widen_rows(rows: te.Tensor) -> te.Tensor:
    """The float32 elements of a narrow table's rows, which lie along the last axis."""
    if str(rows.dtype) != QUANTIZED:
        return injective(
            "widen_rows", rows.shape, lambda *i: _widened(as_expr(rows(*i)), "float32")
        )
    width = row_width(int(rows.shape[-1]), QUANTIZED)

    def element(*i: Expr) -> Expr:
        scale, zero = (
            _float_at(lambda place: rows(*i[:-1], place), at) for at in (width, width + 4)
        )
        return _decoded(as_expr(rows(*i)), scale, zero)

    return injective("widen_rows", [*rows.shape[:-1], width], element)
