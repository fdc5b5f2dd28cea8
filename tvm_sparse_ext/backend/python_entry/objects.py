"""Reads Python's own numbers and strings, and NumPy's scalars."""

from collections.abc import Callable
from ctypes import c_int32, sizeof

from ...ir.scalars import Expr, any_of, equal
from ...runtime.native import abi
from ...runtime.native.abi import Interpreter, PyBytes, PyList, PyObject, Word
from ..code import At, Code, Routine
from ..services.frames import STRING
from .numbers import INT64, widen, widened
from .sink import Sink, add_bytes, add_items, add_text

_VALUE = sizeof(PyObject)
"""Where a float, and a number of NumPy's, has its value."""


def type_of(c: Code, value: Expr) -> Expr:
    return At(c, PyObject, value).type


@Routine
def _numpy_scalar_type(c: Code, python: At[Interpreter], type: Expr) -> None:
    with c.loop(0, python.scalar_count) as i:
        c.give_if(equal(python.scalars[i].python_type, type), python.scalars[i].type)
    c.give(-1)


@Routine
def _add_strings(c: Code, sink: At[Sink], objects: At[Word], count: Expr) -> None:
    python, ends, size = sink.python, At(c, Word, add_items(c, sink, count)), c.new(Word)
    with c.loop(0, count) as i:
        item = objects[i]
        type = type_of(c, item)
        is_text = c.cell(equal(type, python.str))
        with c.unless(any_of(is_text.get(), equal(type, python.bytes))):
            held = _numpy_scalar_type(c, python, type)
            c.give_unless(any_of(equal(held, abi.PADDED_TEXT), equal(held, abi.PADDED_BYTES)))
            is_text.set(equal(held, abi.PADDED_TEXT))
        with c.if_(is_text.get()):
            text = c.invoke(python.PyUnicode_AsUTF8AndSize, item, size)
            with c.unless(text):
                c.invoke(python.PyErr_Clear)
                c.give()
            ends[i] = add_text(c, sink, text, size[0])
        with c.else_():
            own = At(c, PyBytes, item)
            ends[i] = add_bytes(c, sink, own.field("data"), own.size)
    c.give(True)


def _number_writer(c: Code, sink: At[Sink], wide: str) -> Callable[[Expr, Expr], None]:
    """Gives a function that writes an object's number at an address, or else ends the routine."""
    python, overflow = sink.python, c.new(c_int32)
    integer, real, read_integer = python.int, python.float, python.PyLong_AsLongLongAndOverflow

    def write(item: Expr, place: Expr) -> None:
        def write_exact(value: Expr) -> None:
            value, exact = widened(c, value, wide)
            c.give_unless(exact)
            c.write(place, value, wide)

        type = type_of(c, item)
        with c.if_(equal(type, integer)):
            value = c.invoke(read_integer, item, overflow)
            c.give_if(overflow[0])
            write_exact(value)
        with c.else_():
            with c.if_(equal(type, real)):
                write_exact(c.read(item + _VALUE, "float64"))
            with c.else_():
                c.give_unless(_write_other_number(c, sink, item, place))

    return write


@Routine
def _write_other_number(c: Code, sink: At[Sink], item: Expr, place: Expr) -> None:
    python, type, truth = sink.python, type_of(c, item), c.new(Word)
    with c.if_(equal(type, python.bool)):
        truth[0] = c.invoke(python.PyLong_AsLongLongAndOverflow, item, c.new(c_int32))
        c.give(widen(c, INT64, truth, 0, sink.wide, place, 8, 1))
    c.give(widen(c, _numpy_scalar_type(c, python, type), item + _VALUE, 0, sink.wide, place, 8, 1))


def _for_wide_type(c: Code, sink: At[Sink], add: Callable[[Callable], None]) -> None:
    for wide in ("int64", "float64"):
        with c.if_(equal(sink.wide, abi.TYPES.index(wide))):
            add(_number_writer(c, sink, wide))
    c.give(True)


@Routine
def add_objects(c: Code, sink: At[Sink], objects: At[Word], count: Expr) -> None:
    with c.if_(equal(sink.spec.type, STRING)):
        c.give(_add_strings(c, sink, objects, count))
    target = add_items(c, sink, count)

    def add(write: Callable[[Expr, Expr], None]) -> None:
        with c.loop(0, count) as i:
            write(objects[i], target + 8 * i)

    _for_wide_type(c, sink, add)


@Routine
def add_lists(c: Code, sink: At[Sink], rows: At[Word], count: Expr, length: Expr) -> None:
    """Adds lists of numbers that all have this length. It is the short way for sparse indices."""
    c.give_if(any_of(equal(sink.spec.type, STRING), count > 1 << 31, length > 1 << 16))
    target, list_type = add_items(c, sink, count * length), sink.python.list

    def add(write: Callable[[Expr, Expr], None]) -> None:
        with c.loop(0, count) as i:
            row = At(c, PyList, rows[i])
            c.give_unless(equal(row.type, list_type))
            c.give_unless(equal(row.size, length))
            items = row.items
            with c.loop(0, length) as j:
                write(items[j], target + 8 * (i * length + j))

    _for_wide_type(c, sink, add)
