"""Recognises the lookups in tables that a model stores as int8, float16 or bfloat16."""

import numpy as np
import tvm
from tvm import relax

from ..ir.scalars import Expr, dtype_of, same_shape, static
from ..ir.values import attributes_of, constant, constant_array, is_constant, shape_of
from ..op.indexing import GATHER
from ..op.tables import WIDE_TABLE, wide_table
from . import matching
from .rewriting import Block, block_pass

_CODES, _FLOATS = ("int8", "uint8"), ("float16", "bfloat16")
_NARROWEST_CODES = 4  # with its scale and zero, a narrower row would be larger than in float32


def FindNarrowTables() -> tvm.transform.Pass:
    """Makes a gather, a cast and a scale one lookup in a `wide_table`. That then fuses like any
    other, and its table still stays narrow.

    Before::

        y = (astype(gather(codes, ids), "float32") - 3) * gather(scales, ids)

    After::

        y = gather(wide_table(codes, 3, scales), ids)
    """
    return block_pass("FindNarrowTables", lambda block: block.apply(_absorb))


def _constant_rows(block: Block, value: Expr) -> tuple[relax.Call, Expr] | None:
    """The call and its table, if `value` is rows of a table."""
    call = block.maker(value, GATHER)
    if call is None or attributes_of(call)["axis"]:
        return None
    return call, block.origin(call.args[0])


def _lookup(
    block: Block, like: relax.Call, stored: Expr, zero: np.ndarray, scale: np.ndarray
) -> Expr:
    table = block.emit(
        wide_table(stored, *(constant(np.asarray(x, "float32")) for x in (zero, scale)))
    )
    return relax.Call(like.op, [table, like.args[1]], like.attrs)


def _absorb(block: Block, value: Expr) -> Expr | None:
    if not matching.is_elementwise(value) or dtype_of(value) != "float32":
        return None
    name = matching.name_of(value)
    if name == "astype":
        return _absorb_cast(block, value.args[0])
    if name not in ("subtract", "multiply", "add"):
        return None
    orders = [value.args] if name == "subtract" else [value.args, value.args[::-1]]
    for rows, other in orders:
        found = _constant_rows(block, rows)
        table = None if found is None else block.call(found[1], WIDE_TABLE)
        if found is None or table is None or dtype_of(table.args[0]) not in _CODES:
            continue
        numbers = _for_each_row(block, other, found[0])
        if numbers is not None and same_shape(shape_of(value), shape_of(rows)):
            if (both := _applied(name, numbers, *map(constant_array, table.args[1:]))) is not None:
                return _lookup(block, found[0], table.args[0], *both)
    return None


def _absorb_cast(block: Block, rows: Expr) -> Expr | None:
    found = _constant_rows(block, rows)
    if found is None or not is_constant(table := found[1]) or table.ty.ndim != 2:
        return None
    count, width = shape_of(table)
    is_narrow = dtype_of(table) in _FLOATS or (
        dtype_of(table) in _CODES and width >= _NARROWEST_CODES
    )
    if not (is_narrow and count and width):
        return None
    return _lookup(block, found[0], table, np.zeros(()), np.ones(()))


def _for_each_row(block: Block, value: Expr, lookup: relax.Call) -> np.ndarray | None:
    """The scalar that `value` is, or the column that it takes the same rows of as the lookup."""
    if is_constant(source := block.origin(value)):
        return constant_array(source).reshape(()) if constant_array(source).size == 1 else None
    if not same_shape(shape_of(value), [*shape_of(lookup.args[1]), 1]):
        return None
    reshape = block.maker(value, "reshape")
    found = _constant_rows(block, value if reshape is None else reshape.args[0])
    if (
        found is None
        or not is_constant(found[1])
        or not block.same(found[0].args[1], lookup.args[1])
    ):
        return None
    column = constant_array(found[1]).reshape(-1, 1)
    return column if len(column) == static(shape_of(lookup.args[0])[0]) else None


def _applied(
    name: str, numbers: np.ndarray, zero: np.ndarray, scale: np.ndarray
) -> list[np.ndarray] | None:
    """The zero and the scale once the operator has been applied, if they can stand for it."""
    with np.errstate(all="ignore"):
        if name == "multiply":
            scale = scale * numbers
        else:
            zero = zero + np.where(numbers, numbers / scale, 0) * (1 if name == "subtract" else -1)
    return [zero, scale] if np.isfinite(zero).all() and np.isfinite(scale).all() else None
