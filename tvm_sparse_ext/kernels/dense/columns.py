"""Writes narrow columns side by side, from tensors or from the rows that ids pick in tables."""

import itertools
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from tvm import te

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    as_index,
    minimum,
    negate,
    outside,
    select,
    unravel,
)
from ...ir.targets import on_gpu
from ..language.cpu_loops import vector_pieces
from ..language.messages import Text, index_message
from ..language.primitives import Item, Primitives
from ..language.stage import opaque
from .tables import row_reader, stored_width

_BLOCK_ROWS = 64
_WIDEST_UNROLLED = 128


class Column(NamedTuple):
    """Some runs of `width` elements in each row. Without `ids` they are the source's own."""

    source: te.Tensor
    ids: te.Tensor | None
    runs: int
    width: int
    node: str = ""


class _Kind(NamedTuple):
    """All that a column's code depends on."""

    dtype: str
    id_dtype: str | None
    runs: int
    width: int


class _Field(IntEnum):
    SOURCE = 0
    OFFSET = 1
    IDS = 2
    TABLE_ROWS = 3
    TEXT = 4


def join_columns(columns: Sequence[Column], rows: Dim, dtype: str) -> te.Tensor:
    """A matrix of the columns. An id that is not in its table is an error. Columns of one kind
    share their code, so the kernel does not grow with their number."""
    operands = (x for own in columns for x in (own.source, own.ids))
    tensors = list(dict.fromkeys(x for x in operands if x is not None))
    groups: dict[_Kind, list[tuple[Column, int]]] = {}
    total = 0
    for own in columns:
        id_dtype = None if own.ids is None else str(own.ids.dtype)
        kind = _Kind(str(own.source.dtype), id_dtype, own.runs, own.width)
        groups.setdefault(kind, []).append((own, total))
        total += own.runs * own.width
    ends = itertools.accumulate(map(len, groups.values()), initial=0)
    kinds = dict(zip(groups, itertools.starmap(range, itertools.pairwise(ends)), strict=True))

    def body(k: Primitives, *buffers: Buffer) -> None:
        buffer_of = dict(zip(tensors, buffers, strict=False))
        table = _describe(k, list(itertools.chain(*groups.values())), buffer_of)
        copy = _copy_by_element if on_gpu() else _copy_by_block
        with k.if_(copy(k, kinds, k.share(table), k.flat(buffers[-1]), rows, total)):
            for kind, numbers in kinds.items():
                if kind.id_dtype:
                    with k.loop(numbers.start, numbers.stop) as number:
                        _Reader(k, kind, table, number).refuse_bad_id(rows * kind.runs)

    return opaque("join_columns", tensors, [([rows, total], dtype)], body)[0]


def _copy_by_block(
    k: Primitives, kinds: dict[_Kind, range], table: Buffer, out: Buffer, rows: Dim, total: int
) -> Expr:
    """Copies the columns a block of rows at a time, and says whether an id is bad."""

    def write(alarm: Callable[[], None], block: Expr) -> None:
        first = k.let(block * _BLOCK_ROWS)
        end = k.let(minimum(first + _BLOCK_ROWS, rows))
        for kind, numbers in kinds.items():
            with k.loop(numbers.start, numbers.stop) as number:
                column = _Reader(k, kind, table, number)
                with k.loop(first, end) as row, k.loop(0, kind.runs) as run:
                    place = k.let(row * total + column.offset + run * kind.width)
                    element = column.run(row * kind.runs + run, str(out.dtype), alarm)
                    _copy_run(k, element, kind.width, out, place)

    blocks = (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    return k.map_with_alarm([blocks], write, minimum(rows, _BLOCK_ROWS) * total)


def _copy_run(k: Primitives, element: Item, width: int, out: Buffer, place: Expr) -> None:
    if width > _WIDEST_UNROLLED:
        with k.loop(0, width) as c:
            k.store(out, place + c, element(c))
        return
    for first, size in vector_pieces(width):
        with k.lanes(size) as c:
            k.store(out, place + first + c, element(first + c))


def _copy_by_element(
    k: Primitives, kinds: dict[_Kind, range], table: Buffer, out: Buffer, rows: Dim, total: int
) -> Expr:
    """Copies the columns with a thread for each element, and says whether an id is bad. The threads
    of a row take the columns in the table's order."""

    def write(alarm: Callable[[], None], row: Expr, thread: Expr) -> None:
        first = 0
        for kind, numbers in kinds.items():
            shape = [len(numbers), kind.runs, kind.width]
            with k.if_(all_of(thread >= first, thread < first + math.prod(shape))):
                number, run, c = map(k.let, unravel(thread - first, shape))
                column = _Reader(k, kind, table, numbers.start + number)
                element = column.run(row * kind.runs + run, str(out.dtype), alarm)
                k.store(out, row * total + column.offset + run * kind.width + c, element(c))
            first += math.prod(shape)

    return k.map_with_alarm([rows, total], write)


def _describe(
    k: Primitives, group: Sequence[tuple[Column, int]], buffer_of: dict[te.Tensor, Buffer]
) -> Buffer:
    table = k.stack([len(group), len(_Field)], "int64")
    for number, (column, offset) in enumerate(group):
        fields: dict[int, Dim] = {
            _Field.SOURCE: k.address(buffer_of[column.source].data).astype("int64"),
            _Field.OFFSET: offset,
        }
        if column.ids is not None:
            prefix = f"{column.node}: " if column.node else ""
            start = prefix + str(index_message(0, 0)[0])
            fields[_Field.IDS] = k.address(buffer_of[column.ids].data).astype("int64")
            fields[_Field.TABLE_ROWS] = column.source.shape[0]
            fields[_Field.TEXT] = k.text(start).astype("int64")
        for field, value in fields.items():
            k.store(table, [number, int(field)], value)
    return table


class _Reader:
    """One column, as its row of a table describes it."""

    def __init__(self, k: Primitives, kind: _Kind, table: Buffer, number: Expr) -> None:
        self._k, self._kind = k, kind
        self._field = lambda field: k.let(table[number, int(field)])
        self.offset = self._field(_Field.OFFSET)
        self._source = self._array(_Field.SOURCE, kind.dtype)
        if kind.id_dtype:
            self._ids = self._array(_Field.IDS, kind.id_dtype)
            self._table_rows = self._field(_Field.TABLE_ROWS)

    def _array(self, field: _Field, dtype: str) -> Buffer:
        return self._k.view(self._field(field).astype("uint64"), [2**56], dtype)

    def run(self, number: Expr, dtype: str, alarm: Callable[[], None]) -> Item:
        """A function from a place in one run to its element."""
        k, width = self._k, self._kind.width
        if self._kind.id_dtype:
            wanted = k.let(as_index(self._ids[number]))
            is_valid = k.let(wanted.astype("uint64") < self._table_rows.astype("uint64"))
            with k.if_(negate(is_valid)):
                alarm()
            number = select(is_valid, wanted, 0)
        start = k.let(number * stored_width(width, self._kind.dtype))
        return row_reader(k, self._source, start, width, dtype)

    def refuse_bad_id(self, count: Dim) -> None:
        k = self._k
        [bad] = k.find(count, lambda i: outside(as_index(self._ids[i]), self._table_rows))
        with k.if_(bad < count):
            start = Text(self._field(_Field.TEXT).astype("uint64"))
            k.fail(start, *index_message(k.read(self._ids, bad), self._table_rows)[1:])
