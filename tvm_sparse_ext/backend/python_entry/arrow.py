"""Reads columns through Arrow's C data interface: numbers, strings, and lists of either."""

from ctypes import POINTER, Structure

import numpy as np

from ...ir.scalars import Expr, all_of, any_of, equal
from ...runtime.native.abi import TYPES, Slot, Word, Words, fields
from ..code import At, Code, Routine
from ..services.frames import STRING
from ..services.libc import same_text
from ..services.memory import reserve
from .sequences import tuple_items
from .sharing import widen_matrix
from .sink import Sink, add_items, finish, is_usable, set_column, set_data, set_text, take_numbers

_NUMBERS = dict(zip("csilCSILefg", TYPES[1:12], strict=True))


class _Schema(Structure):
    _fields_ = [
        *fields("format", "name", "metadata", "flags", "child_count", children=Words),
        *fields("dictionary"),
    ]


class _Array(Structure):
    _fields_ = [
        *fields("length", "null_count", "offset", "buffer_count", "child_count"),
        *fields(buffers=Words, children=Words),
    ]


class _Column(Structure):
    """`count` elements of an array, from its `first`, in which the array's offset is included."""

    _fields_ = fields("first", "count", schema=POINTER(_Schema), array=POINTER(_Array))


def _open(c: Code, sink: At[Sink], capsules: Expr) -> At[_Column]:
    python, column = sink.python, c.new(_Column)
    for place, name in enumerate(("schema", "array")):
        capsule = tuple_items(c, python, capsules)[place]
        pointer = c.invoke(python.PyCapsule_GetPointer, capsule, f"arrow_{name}")
        with c.unless(pointer):
            c.invoke(python.PyErr_Clear)
            c.give()
        setattr(column, name, pointer)
    column.first, column.count = column.array.offset, column.array.length
    return column


def _require_plain(c: Code, column: At[_Column]) -> None:
    """Ends the routine for a column with a dictionary, which Python decodes, or with nulls, which
    Python refuses by name."""
    array = column.array
    c.give_if(any_of(c.is_set(column.schema.dictionary), array.buffer_count < 1))
    c.give_if(all_of(c.is_set(array.null_count), c.is_set(array.buffers[0])))


def _has_format(c: Code, column: At[_Column], *formats: str) -> Expr:
    return any_of(*(same_text(c, column.schema.format, format) for format in formats))


@Routine
def _copy_offsets(c: Code, column: At[_Column], is_large: Expr, target: At[Word]) -> None:
    """Writes the column's `count + 1` offsets, counted from the first, and gives the first."""
    offsets, first = column.array.buffers[1], c.cell(0)
    target[0] = 0
    c.give_unless(column.count)
    for dtype, is_chosen in (("int32", equal(is_large, 0)), ("int64", is_large > 0)):
        with c.if_(is_chosen):
            start = c.let(offsets + column.first * np.dtype(dtype).itemsize)
            source = c.view(start.astype("uint64"), [column.count + 1], dtype)
            first.set(source[0].astype("int64"))
            with c.loop(1, column.count + 1) as i:
                target[i] = source[i].astype("int64") - first.get()
    c.give(first.get())


@Routine
def _add_numbers(c: Code, sink: At[Sink], type: Expr, data: Expr, size: Expr, count: Expr) -> None:
    widen_matrix(c, sink, type, data, add_items(c, sink, count), (count, size))


@Routine
def _read_elements(c: Code, sink: At[Sink], column: At[_Column]) -> None:
    """Makes the column's elements the input's data. It copies only the ends of strings, and numbers
    that it cannot use as they are."""
    _require_plain(c, column)
    count, buffers = column.count, column.array.buffers
    with c.if_(equal(sink.spec.type, STRING)):
        is_large = _has_format(c, column, "U", "Z")
        c.give_unless(any_of(is_large, _has_format(c, column, "u", "z")))
        offsets = At(c, Word, add_items(c, sink, count + 1))
        first = _copy_offsets(c, column, is_large, offsets)
        set_data(c, sink, offsets.pointer + 8)
        set_text(c, sink, buffers[2] + first, offsets[count])
        c.give(True)
    letter, type, size = c.read(column.schema.format, "int16"), c.cell(-1), c.cell(0)
    for format, dtype in _NUMBERS.items():
        with c.if_(equal(letter, ord(format))):  # and a NUL after it
            type.set(TYPES.index(dtype))
            size.set(np.dtype(dtype).itemsize)
    c.give_if(type.get() < 0)
    data = c.let(buffers[1] + column.first * size.get())
    with c.if_(is_usable(sink, type.get(), data)):
        c.give(take_numbers(c, sink, type.get(), data, count))
    c.give_unless(_add_numbers(c, sink, type.get(), data, size.get(), count))
    c.give(finish(c, sink))


@Routine
def _enter_lists(c: Code, sink: At[Sink], column: At[_Column], splits: At[Slot]) -> None:
    """Makes a column of lists that of their items, and fills `splits`. Gives the number of
    splits."""
    _require_plain(c, column)
    rows, format, first = column.count, column.schema.format, c.cell(0)
    starts = At(c, Word, reserve(c, sink.work, splits, 8 * (rows + 1)))
    with c.if_(_has_format(c, column, "+l", "+L")):
        first.set(_copy_offsets(c, column, _has_format(c, column, "+L"), starts))
    with c.else_():
        c.give_if(c.invoke("strncmp", format, "+w:", 3, result="int32"))
        width = c.invoke("strtol", format + 3, 0, 10)
        first.set(column.first * width)
        with c.loop(0, rows + 1) as i:
            starts[i] = i * width
    column.schema, column.array = column.schema.children[0], column.array.children[0]
    column.first, column.count = column.array.offset + first.get(), starts[rows]
    c.give(rows + 1)


@Routine
def read_arrow_rows(c: Code, sink: At[Sink], capsules: Expr, splits: At[Slot]) -> None:
    """Reads a column of lists as `read_rows` reads Python's."""
    column = _open(c, sink, capsules)
    split_count = _enter_lists(c, sink, column, splits)
    c.give_unless(split_count)
    sink.shape[0] = column.count
    c.give_if(_read_elements(c, sink, column), split_count)


@Routine
def read_arrow(c: Code, sink: At[Sink], capsules: Expr, splits: At[Slot]) -> None:
    """Makes a column, or one of equally long lists, the input."""
    column, rank = _open(c, sink, capsules), sink.spec.rank
    with c.unless(column.schema.child_count):
        c.give_unless(set_column(c, sink, column.count))
        c.give(_read_elements(c, sink, column))
    c.give_if(rank < 2)
    sink.shape[0] = column.count
    with c.loop(1, rank) as axis:
        split_count = _enter_lists(c, sink, column, splits)
        c.give_if(split_count < 2)
        starts = At(c, Word, splits.address)
        sink.shape[axis] = length = starts[1]
        with c.loop(2, split_count) as i:
            c.give_unless(equal(starts[i], i * length))
    c.give(_read_elements(c, sink, column))
