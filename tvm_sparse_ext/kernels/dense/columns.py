"""Writes narrow columns side by side, from tensors or from the rows that ids pick in tables."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tvm import te

from ...ir.scalars import Buffer, Dim, Expr, as_index, minimum, negate, outside, select
from ..language.cpu_loops import vector_pieces
from ..language.messages import Text, index_message
from ..language.primitives import Primitives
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
    """A matrix of the columns, on a CPU. An id that is not in its table is an error. Columns of one
    kind share their code, so the kernel does not grow with their number."""
    tensors = list(dict.fromkeys(x for own in columns for x in own[:2] if x is not None))
    kinds: dict[_Kind, list[tuple[Column, int]]] = {}
    total = 0
    for own in columns:
        id_dtype = None if own.ids is None else str(own.ids.dtype)
        kind = _Kind(str(own.source.dtype), id_dtype, own.runs, own.width)
        kinds.setdefault(kind, []).append((own, total))
        total += own.runs * own.width

    def body(k: Primitives, *buffers: Buffer) -> None:
        buffer_of, out = dict(zip(tensors, buffers, strict=False)), k.flat(buffers[-1])
        tables = {kind: _describe(k, group, buffer_of) for kind, group in kinds.items()}
        has_failed = k.stack([1], "int64")
        k.store(has_failed, 0, 0)

        def write(block: Expr) -> None:
            first = k.let(block * _BLOCK_ROWS)
            end = k.let(minimum(first + _BLOCK_ROWS, rows))
            for kind, table in tables.items():
                with k.loop(0, table.shape[0]) as number:
                    column = _Reader(k, kind, table, number)
                    with k.loop(first, end) as row, k.loop(0, kind.runs) as run:
                        place = k.let(row * total + column.offset + run * kind.width)
                        column.copy(row * kind.runs + run, out, place, has_failed)

        k.map([(rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS], write, minimum(rows, _BLOCK_ROWS) * total)
        with k.if_(has_failed[0] > 0):
            for kind, table in tables.items():
                if kind.id_dtype:
                    with k.loop(0, table.shape[0]) as number:
                        _Reader(k, kind, table, number).refuse_bad_id(rows * kind.runs)

    return opaque("join_columns", tensors, [([rows, total], dtype)], body)[0]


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
            start = f"{column.node}: " * bool(column.node) + str(index_message(0, 0)[0])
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

    def copy(self, run: Expr, out: Buffer, place: Expr, has_failed: Buffer) -> None:
        k, width = self._k, self._kind.width
        if self._kind.id_dtype:
            wanted = k.let(as_index(self._ids[run]))
            is_valid = k.let(wanted.astype("uint64") < self._table_rows.astype("uint64"))
            with k.if_(negate(is_valid)):
                k.store(has_failed, 0, 1)
            run = select(is_valid, wanted, 0)
        start = k.let(run * stored_width(width, self._kind.dtype))
        element = row_reader(k, self._source, start, width, str(out.dtype))
        if width > _WIDEST_UNROLLED:
            with k.loop(0, width) as c:
                k.store(out, place + c, element(c))
            return
        for first, size in vector_pieces(width):
            with k.lanes(size) as c:
                k.store(out, place + first + c, element(first + c))

    def refuse_bad_id(self, count: Dim) -> None:
        k = self._k
        with k.loop(0, count) as i:
            wanted = k.let(as_index(self._ids[i]))
            with k.if_(outside(wanted, self._table_rows)):
                start = Text(self._field(_Field.TEXT).astype("uint64"))
                k.fail(start, *index_message(wanted, self._table_rows)[1:])
