"""Reads the rows of a table, which may be stored narrower than they are used.

A table of uint8 is quantised. Each row is its codes, and then the bytes of two float32, a scale and
a zero: an element is `(code - zero) * scale`. So a lookup touches one stretch of memory.
"""

from collections.abc import Callable

import numpy as np
from tvm import te, tirx

from ...ir.scalars import Buffer, Dim, Expr, as_expr, const
from ..language.builder import Builder
from ..language.stage import injective

QUANTIZED, ROW_EXTRA = "uint8", 8
NARROW_DTYPES = ("float16", "bfloat16", QUANTIZED)


def row_width(stored_width: int, stored_dtype: str) -> int:
    return stored_width - ROW_EXTRA * (stored_dtype == QUANTIZED)


def stored_width(width: int, stored_dtype: str) -> int:
    return width + ROW_EXTRA * (stored_dtype == QUANTIZED)


def quantized_rows(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Rows of a quantised table, from a matrix of uint8 and a column each of scales and zeros."""
    ends = np.empty((len(codes), 2), "<f4")
    ends[:, :1], ends[:, 1:] = scales, zeros
    return np.concatenate([codes, ends.view(np.uint8)], 1)


def _float_at(byte: Callable[[int], Expr], start: int) -> Expr:
    """LLVM makes one load of these, and a GPU has none that is unaligned."""
    word = as_expr(byte(start)).astype("uint32")
    for place in range(1, 4):
        word |= as_expr(byte(start + place)).astype("uint32") << const(8 * place, "uint32")
    return tirx.reinterpret("float32", word)


def _widened(stored: Expr, dtype: str) -> Expr:
    """bfloat16 is read as uint16, since TVM fails on vectors of it."""
    if str(stored.ty.dtype) == "uint16":
        return tirx.reinterpret("float32", stored.astype("uint32") << const(16, "uint32"))
    return stored.astype(dtype)


def array_dtype(stored_dtype: str) -> str:
    """The type of the array that `row_reader` takes."""
    return "uint16" if stored_dtype == "bfloat16" else stored_dtype


def row_reader(
    k: Builder, table: Buffer, start: Expr, width: int, dtype: str
) -> Callable[[Dim], Expr]:
    """A function from a column to its element, for the row at `start` of a flat table."""
    if str(table.dtype) != QUANTIZED or dtype == QUANTIZED:
        return lambda column: _widened(table[start + column], dtype)
    scale, zero = (
        k.cell(_float_at(lambda i: table[start + i], at)).peek() for at in (width, width + 4)
    )
    return lambda column: (table[start + column].astype("int32").astype(dtype) - zero) * scale


def dequantize_rows(rows: te.Tensor) -> te.Tensor:
    """The float32 elements of quantised rows, which lie along the last axis."""
    width = row_width(int(rows.shape[-1]), QUANTIZED)
    ends = injective(
        "scales",
        [*rows.shape[:-1], 2],
        lambda *i: _float_at(lambda place: rows(*i[:-1], width + 4 * i[-1] + place), 0),
    )

    def element(*i: Expr) -> Expr:
        code = as_expr(rows(*i)).astype("int32").astype("float32")
        return (code - ends(*i[:-1], 1)) * ends(*i[:-1], 0)

    return injective("dequantize_rows", [*rows.shape[:-1], width], element)
