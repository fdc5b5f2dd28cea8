"""Reads Python's own numbers and strings, and NumPy's scalars."""

from ctypes import c_int32, sizeof

from ...ir.scalars import Expr, any_of, as_expr, equal
from ...runtime.native import abi
from ...runtime.native.abi import Interpreter, PyBytes, PyObject, Word
from ..code import At, Code, Routine
from ..services.models import STRING
from .numbers import INT64, widen, widened
from .sink import Sink, add_items, add_text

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
        text = c.cell(At(c, PyBytes, item).field("data"))
        with c.if_(is_text.get()):
            text.set(c.invoke(python.PyUnicode_AsUTF8AndSize, item, size))
            with c.unless(text.get()):
                c.invoke(python.PyErr_Clear)
                c.give()
        with c.else_():
            size[0] = At(c, PyBytes, item).size
        ends[i] = add_text(c, sink, text.get(), size[0])
    c.give(True)


def _add_numbers(c: Code, sink: At[Sink], objects: At[Word], count: Expr, wide: str) -> None:
    python, target, overflow = sink.python, add_items(c, sink, count), c.new(c_int32)
    integer, real, read_integer = python.int, python.float, python.PyLong_AsLongLongAndOverflow
    with c.loop(0, count) as i:
        item, place = objects[i], target + 8 * i
        type = type_of(c, item)

        def add(value: Expr, is_valid: Expr, place: Expr = place) -> None:
            value, exact = widened(c, value, wide)
            c.give_unless(as_expr(is_valid) & exact)
            c.write(place, value, wide)

        with c.if_(equal(type, real)):
            add(c.read(item + _VALUE, "float64"), as_expr(True))
        with c.else_():
            with c.if_(any_of(equal(type, integer), equal(type, python.bool))):
                add(c.invoke(read_integer, item, overflow), equal(overflow[0], 0))
            with c.else_():
                held = _numpy_scalar_type(c, python, type)
                c.give_unless(widen(c, held, item + _VALUE, 0, sink.wide, place, 8, 1))
    c.give(True)


@Routine
def add_objects(c: Code, sink: At[Sink], objects: At[Word], count: Expr) -> None:
    with c.if_(equal(sink.spec.type, STRING)):
        c.give(_add_strings(c, sink, objects, count))
    with c.if_(equal(sink.wide, INT64)):
        _add_numbers(c, sink, objects, count, "int64")
    _add_numbers(c, sink, objects, count, "float64")
