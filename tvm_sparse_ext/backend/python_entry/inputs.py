"""Puts one of the caller's values into the frame: a flat input, or a whole sparse or ragged one."""

from ctypes import POINTER, Structure

from ...ir.scalars import Expr, all_of, equal, maximum
from ...runtime.native.abi import Layout, Plan, PyArray, PyTuple, Whole, Word, Words, fields
from ..code import At, Code, Routine
from ..services import memory
from ..services.frames import words_of
from ..services.records import SCRATCH_SLOTS, Model, Workspace
from .arrays import ALIGNED, CONTIGUOUS, is_swapped, read_array
from .arrow import read_arrow, read_arrow_rows
from .objects import type_of
from .sequences import read_nested, read_rows, tuple_items
from .sink import Sink, add_items, finish, start

READ, RAISED, IRREGULAR = range(3)
"""How reading ends. An irregular call is one for Python to sort out."""

HELD_SLOT, _SPLITS_SLOT = range(SCRATCH_SLOTS, SCRATCH_SLOTS + memory.ENTRY_SLOTS)
HELD_PER_VALUE = 3
"""A value, and what Python makes of it in two tries."""


class Call(Structure):
    """One call from Python. `held` has references to all that the frame points into. It starts with
    the value, or null, for each input and then for each whole tensor."""

    _fields_ = [
        *fields(plan=POINTER(Plan), model=POINTER(Model), work=POINTER(Workspace)),
        *fields("held_count", held=Words),
    ]


def _sink_for(c: Code, call: At[Call], number: Expr) -> At[Sink]:
    sink, work, spec = c.new(Sink), call.work, call.model.description.inputs[number]
    first_slot = SCRATCH_SLOTS + memory.ENTRY_SLOTS + memory.SLOTS_PER_INPUT * number
    sink.python, sink.work, sink.spec = call.plan.python, work, spec
    sink.items, sink.other = work.slots[first_slot], work.slots[first_slot + 1]
    sink.shape = words_of(c, work, spec).pointer + 8
    start(c, sink)
    return sink


def _take_clean_array(c: Code, call: At[Call], number: Expr, value: Expr) -> None:
    """Ends the routine if the value is an array that the model can read where it is."""
    with c.if_(equal(type_of(c, value), call.plan.python.ndarray)):
        array, spec = At(c, PyArray, value), call.model.description.inputs[number]
        is_clean = all_of(
            equal(array.dtype.type_number, call.plan.inputs[number].type_number),
            ~is_swapped(array),
            equal(array.rank, spec.rank),
            equal(array.flags & (CONTIGUOUS | ALIGNED), CONTIGUOUS | ALIGNED),
        )
        with c.if_(is_clean):
            words = words_of(c, call.work, spec)
            words[0] = array.data
            with c.loop(0, array.rank) as axis:
                words[axis + 1] = array.shape[axis]
            c.give(READ)


@Routine
def _convert_flat(c: Code, call: At[Call], number: Expr, value: Expr) -> None:
    python, type = call.plan.python, type_of(c, value)
    sink = _sink_for(c, call, number)
    with c.if_(equal(type, python.arrow)):
        c.give(read_arrow(c, sink, value, call.work.slots[_SPLITS_SLOT]))
    with c.if_(equal(type, python.ndarray)):
        c.give_if(read_array(c, sink, value), True)
        start(c, sink)
    c.give(read_nested(c, sink, value))


def _ask_python(c: Code, call: At[Call], number: Expr, value: Expr, is_last: bool) -> Expr:
    """What Python makes of the value. If that is nothing, the routine ends."""
    python, arguments = call.plan.python, c.new(Word, 3)
    make_integer = python.PyLong_FromLongLong
    arguments[0], arguments[1] = c.invoke(make_integer, number), value
    c.give_unless(arguments[0], RAISED)
    arguments[2] = c.invoke(make_integer, int(is_last))
    made = c.invoke(python.PyObject_Vectorcall, call.plan.convert, arguments, 3, 0)
    c.invoke(python.Py_DecRef, arguments[0])
    c.invoke(python.Py_DecRef, arguments[2])
    c.give_unless(made, RAISED)
    call.held[call.held_count] = made
    call.held_count += 1
    c.give_if(equal(made, python.none), IRREGULAR)
    return made


@Routine
def _read_other_flat(c: Code, call: At[Call], number: Expr, value: Expr) -> None:
    c.give_if(_convert_flat(c, call, number, value), READ)
    for is_last in (False, True):
        made = _ask_python(c, call, number, value, is_last)
        _take_clean_array(c, call, number, made)
        c.give_if(_convert_flat(c, call, number, made), READ)
    c.give(IRREGULAR)


@Routine
def read_flat(c: Code, call: At[Call], number: Expr, value: Expr) -> None:
    _take_clean_array(c, call, number, value)
    c.give(_read_other_flat(c, call, number, value))


@Routine
def _write_sparse(c: Code, call: At[Call], whole: At[Whole], splits: At[Word], rows: Expr) -> None:
    """Writes the indices and the dense shape that put each row's items in its first columns."""
    entries = splits[rows]
    with c.if_(whole.parts[0] >= 0):
        sink = _sink_for(c, call, whole.parts[0])
        indices = At(c, Word, add_items(c, sink, 2 * entries))
        with c.loop(0, rows) as row:
            first = splits[row]
            with c.loop(first, splits[row + 1]) as entry:
                indices[2 * entry], indices[2 * entry + 1] = row, entry - first
        sink.shape[0], sink.shape[1] = entries, 2
        c.give_unless(finish(c, sink))
    c.give_if(whole.parts[2] < 0, True)
    longest, sink = c.cell(0), _sink_for(c, call, whole.parts[2])
    with c.loop(0, rows) as row:
        longest.set(maximum(longest.get(), splits[row + 1] - splits[row]))
    shape = At(c, Word, add_items(c, sink, 2))
    shape[0], shape[1], sink.shape[0] = rows, longest.get(), 2
    c.give(finish(c, sink))


@Routine
def _convert_rows(c: Code, call: At[Call], whole: At[Whole], value: Expr) -> None:
    c.give_if(equal(whole.layout, int(Layout.NONE)))
    is_sparse, slot = equal(whole.layout, int(Layout.SPARSE)), call.work.slots[_SPLITS_SLOT]
    values, split_count = _sink_for(c, call, whole.parts[c.word(is_sparse)]), c.cell(0)
    with c.if_(equal(type_of(c, value), call.plan.python.arrow)):
        split_count.set(read_arrow_rows(c, values, value, slot))
    with c.else_():
        split_count.set(read_rows(c, values, value, slot))
    count = split_count.get()
    c.give_unless(count)
    with c.if_(is_sparse):
        c.give(_write_sparse(c, call, whole, slot.address, count - 1))
    c.give_if(whole.parts[1] < 0, True)
    splits = _sink_for(c, call, whole.parts[1])
    c.invoke("memcpy", add_items(c, splits, count), slot.address, 8 * count)
    splits.shape[0] = count
    c.give(finish(c, splits))


def _take_whole(c: Code, call: At[Call], whole: At[Whole], value: Expr) -> None:
    """Ends the routine if the value is a tuple of the parts, or rows that can be read here."""
    python = call.plan.python
    with c.if_(equal(type_of(c, value), python.tuple)):
        c.give_unless(equal(At(c, PyTuple, value).size, whole.part_count), IRREGULAR)
        with c.loop(0, whole.part_count) as part, c.if_(whole.parts[part] >= 0):
            outcome = read_flat(c, call, whole.parts[part], tuple_items(c, python, value)[part])
            c.give_if(outcome, outcome)
        c.give(READ)
    c.give_if(_convert_rows(c, call, whole, value), READ)


@Routine
def read_whole(c: Code, call: At[Call], whole: At[Whole], number: Expr, value: Expr) -> None:
    _take_whole(c, call, whole, value)
    for is_last in (False, True):
        _take_whole(c, call, whole, _ask_python(c, call, number, value, is_last))
    c.give(IRREGULAR)
