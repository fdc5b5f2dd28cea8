"""Stores tables narrow, and has their lookups widen the rows that they read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..errors import InvalidModelError
from ..ir.large_arrays import converted, row_chunks
from ..ir.scalars import Expr, dtype_of
from ..ir.values import attributes_of, constant, constant_array, is_constant
from ..kernels.dense.tables import QUANTIZED, quantized_rows, stored_width
from ..kernels.sparse.embedding_bag import Lookup
from ..op import columns, embedding_bag
from ..op.indexing import GATHER, PICK
from ..op.operands import as_tensor
from ..op.tables import WIDE_TABLE, widen_rows
from . import matching
from .rewriting import Block, block_pass
from .row_axes import tensors_of

KINDS = ("float32", "float16", "int8")
_LEAST_ELEMENTS = 1024
_LARGEST_CODE = 255


def NarrowTables(kind: str = "float32") -> tvm.transform.Pass:
    """Stores the tables of float32 that only lookups read as `kind`: `"float16"`, or `"int8"` with
    a scale and a zero for each row. A table that `FindNarrowTables` has found keeps its numbers.

    Before::

        y = gather(table, ids)

    After::

        y = widen_rows(gather(narrow_table, ids))
    """
    check_table_kind(kind)
    narrowed = functools.cache(lambda table: _narrowed(constant_array(table), kind))
    packed: dict[tuple[Expr, bytes, bytes], Expr] = {}

    def as_stored(table: Expr, *numbers: np.ndarray) -> Expr:
        """The table as kernels read it. Each lookup has a `wide_table` of its own, and they must
        share one copy."""
        if (key := (table, numbers[0].tobytes(), numbers[1].tobytes())) not in packed:
            packed[key] = constant(_as_stored(constant_array(table), *numbers))
        return packed[key]

    def rewrite(block: Block) -> None:
        others = _read_otherwise(block) if kind != "float32" else set()

        def stored(table: Expr) -> Expr | None:
            if (call := block.call(table, WIDE_TABLE)) is not None:
                codes, *numbers = map(block.origin, call.args)
                return as_stored(codes, *map(constant_array, numbers))
            table = block.origin(table)
            is_table = is_constant(table) and dtype_of(table) == "float32" and table.ty.ndim == 2
            if kind == "float32" or not is_table or table in others:
                return None
            return narrowed(table)

        block.apply(lambda block, value: _reading(block, value, stored))

    return block_pass("NarrowTables", rewrite)


def check_table_kind(kind: str) -> None:
    if kind not in KINDS:
        raise InvalidModelError(f"tables must be float32, float16 or int8, not {kind!r}")


def _tables_of(block: Block, value: Expr) -> list[Expr]:
    """The operands that a call reads only by looking up rows."""
    if GATHER.matches(value):
        return [] if attributes_of(value)["axis"] else [value.args[0]]
    if PICK.matches(value):
        return [value.args[0]] if matching.uniform(block, value.args[2]) == 0 else []
    if columns.JOIN_COLUMNS.matches(value):
        return [column.source for column in columns.columns_of(value) if column.ids is not None]
    if embedding_bag.EMBEDDING_BAGS.matches(value):
        results = embedding_bag.bags_of(value)
        return [x.table for bags in results for x in bags.columns if isinstance(x, Lookup)]
    return []


def _read_otherwise(block: Block) -> set[Expr]:
    found: set[Expr] = set()
    for value in (binding.value for binding in block.bindings):
        if isinstance(value, relax.Call | relax.Tuple):
            operands = value.fields if isinstance(value, relax.Tuple) else tensors_of(value)
            found |= set(map(block.origin, set(operands) - set(_tables_of(block, value))))
    return found


def _reading(block: Block, value: Expr, stored: Callable[[Expr], Expr | None]) -> Expr | None:
    """The call on narrow tables, if it has any."""
    narrow = {x: own for x in _tables_of(block, value) if (own := stored(x)) is not None}
    if not narrow:
        return None
    if GATHER.matches(value):
        return widen_rows(
            block.emit(relax.Call(value.op, [narrow[value.args[0]], value.args[1]], value.attrs))
        )
    if PICK.matches(value):  # all zero bits are a row of zeros in each form
        table = narrow[value.args[0]]
        return widen_rows(block.emit(op.pick(table, value.args[1], as_tensor(0, dtype_of(table)))))
    if columns.JOIN_COLUMNS.matches(value):
        own = [
            x if x.ids is None else x._replace(source=narrow.get(x.source, x.source))
            for x in columns.columns_of(value)
        ]
        return columns.call_for(own, value.args[0], dtype_of(value))

    def column(x: Any) -> Any:
        if not isinstance(x, Lookup) or x.table not in narrow:
            return x
        pooling = dataclasses.replace(x.pooling, widens=True)
        return dataclasses.replace(x, table=narrow[x.table], pooling=pooling)

    results = embedding_bag.bags_of(value)
    return embedding_bag.call_for(
        [embedding_bag.Bags(b.count, list(map(column, b.columns))) for b in results]
    )


def _as_stored(table: np.ndarray, zero: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A `wide_table` in the form that kernels read, with the same numbers."""
    if table.itemsize == 2:
        return table if table.dtype == "float16" else table.view(np.uint16)
    shift = 128 if table.dtype == "int8" else 0
    zeros, scales = (np.broadcast_to(x, (len(table), 1)) for x in (zero + np.float32(shift), scale))

    def rows(part: slice) -> np.ndarray:
        return quantized_rows(
            table[part].view(np.uint8) ^ np.uint8(shift), scales[part], zeros[part]
        )

    return converted(table, rows)


def _narrowed(table: np.ndarray, kind: str) -> Expr | None:
    """The table as `kind`, or None if it is too small to matter or has numbers that do not fit."""
    width = table.shape[1]
    is_quantized = kind == "int8" and stored_width(width, QUANTIZED) < 2 * width
    largest = np.finfo("float32").max / 4 if is_quantized else np.finfo("float16").max
    if table.size < _LEAST_ELEMENTS or not all(
        np.abs(table[part]).max() <= largest for part in row_chunks(table)
    ):
        return None
    if is_quantized:
        return constant(converted(table, lambda part: _quantized(table[part])))
    return constant(converted(table, lambda part: table[part].astype("float16")))


def _quantized(rows: np.ndarray) -> np.ndarray:
    """The rows as codes that span each, from its smallest number to its largest."""
    low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    # A row of one number needs a scale too, and no scale may be denormal.
    scale = np.maximum(np.maximum(high - low, np.abs(low) * 2**-10) / _LARGEST_CODE, 2**-120)
    zero = -low / scale
    codes = np.clip(np.rint(rows / scale + zero), 0, _LARGEST_CODE)
    return quantized_rows(codes.astype(np.uint8), scale, zero)
