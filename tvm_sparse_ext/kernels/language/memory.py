"""The limit on the size of a tensor."""

import math
from collections.abc import Sequence

import tvm

from ...ir.scalars import Dim, Expr, as_expr, const, product, static


def byte_count(shape: Sequence[Dim], dtype: str) -> Dim:
    return product(shape) * tvm.DataType(dtype).itemsize


def fits_in(shape: Sequence[Dim], dtype: str, limit: int) -> Expr:
    """Whether a tensor takes `limit` bytes at most. It holds for no negative size, unless another
    size is zero, and it never overflows."""
    known = [size for size in map(static, shape) if size is not None]
    if 0 in known:
        return as_expr(True)
    most = min(limit, 2**52) // (math.prod(known) * tvm.DataType(dtype).itemsize)
    # Unsigned, so that a negative size is a huge one.
    sizes = [as_expr(size).astype("uint64") for size in shape if static(size) is None]
    if len(sizes) < 2:
        return sizes[0] <= const(most, "uint64") if sizes else as_expr(most > 0)
    return math.prod(size.astype("float64") for size in sizes) <= const(most, "float64")
