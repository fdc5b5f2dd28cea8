"""Reads NumPy's arrays, of any strides."""

from tvm import tirx

from ...ir.scalars import Expr, all_of, any_of, equal, minimum, select
from ...runtime.native import abi
from ...runtime.native.abi import Interpreter, PyArray, Word
from ..code import At, Code, Routine
from ..services.frames import STRING, element_count
from .objects import add_objects
from .sharing import widen_matrix
from .sink import Sink, add_items, add_text, finish, is_usable, set_column, take_numbers, text_room

CONTIGUOUS, ALIGNED, WRITABLE = 0x1, 0x100, 0x400
_SHORT_ROW = 16


def is_swapped(array: At[PyArray]) -> Expr:
    return equal(array.dtype.byte_order, ord(">"))


def element_type(c: Code, python: At[Interpreter], array: At[PyArray]) -> Expr:
    """The number of the array's type, or -1."""
    number = array.dtype.type_number
    is_known = all_of(number >= 0, number < abi.NUMPY_TYPE_NUMBERS, ~is_swapped(array))
    return c.let(select(is_known, python.types[select(is_known, number, 0)], -1))


def _item_size(c: Code, sink: At[Sink], array: At[PyArray]) -> Expr:
    return c.read(array.dtype.pointer + sink.python.item_size_offset, "int32").astype("int64")


def _unpadded(c: Code, text: Expr, size: Expr, unit: str) -> Expr:
    """The bytes of a string of NumPy's, without the NULs that pad it."""
    length, step = c.cell(size), 1 if unit == "uint8" else 4
    with c.repeat(lambda: length.get() > 0):
        with c.if_(c.read(text + length.get() - step, unit).astype("int64")):
            c.leave_loop()
        length.add(-step)
    return length.get()


@Routine
def _add_code_points(c: Code, sink: At[Sink], points: Expr, size: Expr) -> None:
    """Adds UTF-32 to the text as UTF-8."""
    start = text_room(c, sink, size)
    place = c.cell(start)
    with c.loop(0, size >> 2) as i:
        point = c.read(points + 4 * i, "uint32").astype("int64")
        with c.if_(point < 0x80):
            c.write(place.get(), point, "uint8")
            place.add(1)
        with c.else_():
            c.give_if(any_of(point > 0x10FFFF, equal(point >> 11, 0xD800 >> 11)))
            more = c.let(select(point < 0x800, 1, select(point < 0x10000, 2, 3)))
            c.write(place.get(), (c.word(0xFF80) >> more) | (point >> 6 * more), "uint8")
            with c.loop(0, more) as j:
                c.write(place.get() + more - j, ((point >> 6 * j) & 0x3F) | 0x80, "uint8")
            place.add(more + 1)
    sink.text_size += place.get() - start
    c.give(True)


@Routine
def _add_run(
    c: Code, sink: At[Sink], array: At[PyArray], data: Expr, step: Expr, count: Expr
) -> None:
    """Adds `count` of the array's elements, which lie `step` bytes apart."""
    type = element_type(c, sink.python, array)
    with c.if_(equal(type, abi.OBJECTS)):
        together = c.let(select(equal(step, 8), count, minimum(count, 1)))
        with c.loop(0, select(equal(step, 8), 1, count)) as i:
            c.give_unless(add_objects(c, sink, data + i * step, together))
        c.give(True)
    target = add_items(c, sink, count)
    with c.unless(equal(sink.spec.type, STRING)):
        widen_matrix(c, sink, type, data, target, (count, step))
    size = _item_size(c, sink, array)
    c.give_unless(any_of(equal(type, abi.PADDED_BYTES), equal(type, abi.PADDED_TEXT)))
    with c.loop(0, count) as i:
        text = c.let(data + i * step)
        with c.if_(equal(type, abi.PADDED_BYTES)):
            add_text(c, sink, text, _unpadded(c, text, size, "uint8"))
        with c.else_():
            c.give_unless(_add_code_points(c, sink, text, _unpadded(c, text, size, "uint32")))
        At(c, Word, target)[i] = sink.text_size
    c.give(True)


@Routine
def _add_columns(c: Code, sink: At[Sink], array: At[PyArray]) -> None:
    """Adds a matrix of numbers by its few long columns, as indices from `np.argwhere` lie."""
    rows, columns, type = array.shape[0], array.shape[1], element_type(c, sink.python, array)
    target = add_items(c, sink, rows * columns)
    widen_matrix(
        c, sink, type, array.data, target, (rows, array.strides[0]), (columns, array.strides[1])
    )


@Routine
def add_array(c: Code, sink: At[Sink], array: At[PyArray]) -> None:
    rank, shape, strides = array.rank, array.shape, array.strides
    count, type = element_count(c, shape, rank), element_type(c, sink.python, array)
    c.give_if(type < 0)
    with c.if_(array.flags & CONTIGUOUS):  # as an empty array and a scalar always are
        c.give(_add_run(c, sink, array, array.data, _item_size(c, sink, array), count))
    length, is_even = shape[rank - 1], c.cell(True)
    with c.loop(1, rank) as axis:
        is_even.set(all_of(is_even.get(), equal(strides[axis - 1], strides[axis] * shape[axis])))
    with c.if_(is_even.get()):
        c.give(_add_run(c, sink, array, array.data, strides[rank - 1], count))
    is_numeric = all_of(type < STRING, ~equal(sink.spec.type, STRING))
    with c.if_(all_of(is_numeric, equal(rank, 2), length <= _SHORT_ROW)):
        c.give(_add_columns(c, sink, array))
    with c.loop(0, tirx.truncdiv(count, length)) as row:
        rest, data = c.cell(row), c.cell(array.data)
        with c.loop(0, rank - 1) as back:
            axis = rank - 2 - back
            data.add(tirx.truncmod(rest.get(), shape[axis]) * strides[axis])
            rest.set(tirx.truncdiv(rest.get(), shape[axis]))
        c.give_unless(_add_run(c, sink, array, data.get(), strides[rank - 1], length))
    c.give(True)


@Routine
def read_array(c: Code, sink: At[Sink], array: At[PyArray]) -> None:
    """Makes the array the input, without a copy where it can."""
    rank, type = array.rank, element_type(c, sink.python, array)
    with c.if_(equal(rank, sink.spec.rank)):
        with c.loop(0, rank) as axis:
            sink.shape[axis] = array.shape[axis]
    with c.else_():
        c.give_unless(equal(rank, 1))
        c.give_unless(set_column(c, sink, array.shape[0]))
    with c.if_(all_of(c.is_set(array.flags & CONTIGUOUS), is_usable(sink, type, array.data))):
        c.give(take_numbers(c, sink, type, array.data, element_count(c, array.shape, rank)))
    c.give_unless(add_array(c, sink, array))
    c.give(finish(c, sink))
