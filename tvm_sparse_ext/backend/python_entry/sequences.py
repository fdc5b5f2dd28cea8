"""Reads nested lists and tuples, whose rows may be arrays, and object arrays of such rows."""

from ...ir.scalars import Expr, all_of, equal
from ...runtime.native import abi
from ...runtime.native.abi import Interpreter, PyArray, PyList, PyTuple, Word
from ..code import At, Code, Routine
from ..services.memory import reserve
from .arrays import CONTIGUOUS, add_array, element_type
from .objects import add_lists, add_objects, type_of
from .sink import Sink, finish, set_column


def tuple_items(c: Code, python: At[Interpreter], value: Expr) -> At[Word]:
    return At(c, Word, value + python.tuple_offset)


def items_of(c: Code, python: At[Interpreter], value: Expr) -> tuple[At[Word], Expr]:
    """The objects in a list, a tuple or an object vector, and their number, which is else -1."""
    items, count, type = c.cell(0), c.cell(-1), type_of(c, value)
    with c.if_(equal(type, python.list)):
        items.set(At(c, PyList, value).items.pointer)
        count.set(At(c, PyList, value).size)
    with c.if_(equal(type, python.tuple)):
        items.set(tuple_items(c, python, value).pointer)
        count.set(At(c, PyTuple, value).size)
    with c.if_(equal(type, python.ndarray)):
        array = At(c, PyArray, value)
        holds_objects = equal(element_type(c, python, array), abi.OBJECTS)
        with c.if_(all_of(holds_objects, equal(array.rank, 1), c.is_set(array.flags & CONTIGUOUS))):
            items.set(array.data)
            count.set(array.shape[0])
    return At(c, Word, items.get()), count.get()


@Routine
def _add_row(c: Code, sink: At[Sink], row: Expr) -> None:
    items, count = items_of(c, sink.python, row)
    with c.if_(count >= 0):
        c.give(add_objects(c, sink, items, count))
    c.give_unless(equal(type_of(c, row), sink.python.ndarray))
    c.give_unless(equal(At(c, PyArray, row).rank, 1))
    c.give(add_array(c, sink, row))


def _note_size(c: Code, sink: At[Sink], axis: Expr, size: Expr) -> None:
    with c.unless(equal(sink.shape[axis], size)):
        c.give_if(sink.shape[axis] >= 0)
        sink.shape[axis] = size


@Routine
def _add_nested(c: Code, sink: At[Sink], value: Expr, axis: Expr) -> None:
    """Adds a value that has at least two of the input's axes, from `axis` on."""
    items, count = items_of(c, sink.python, value)
    c.give_if(count < 1)  # an empty list cannot show the other sizes
    _note_size(c, sink, axis, count)
    holds_rows = c.let(equal(axis + 2, sink.spec.rank))
    with c.if_(all_of(holds_rows, equal(type_of(c, items[0]), sink.python.list))):
        length, earlier = At(c, PyList, items[0]).size, sink.count
        _note_size(c, sink, axis + 1, length)
        c.give_if(add_lists(c, sink, items, count, length), True)
        sink.count = earlier
    with c.loop(0, count) as i:
        with c.if_(holds_rows):
            before = sink.count
            c.give_unless(_add_row(c, sink, items[i]))
            _note_size(c, sink, axis + 1, sink.count - before)
        with c.else_():
            c.give_unless(_add_nested(c, sink, items[i], axis + 1))
    c.give(True)


@Routine
def read_nested(c: Code, sink: At[Sink], value: Expr) -> None:
    """Makes a scalar or a rectangular nest of sequences the input."""
    rank = sink.spec.rank
    with c.if_(equal(rank, 0)):
        alone = c.new(Word)
        alone[0] = value
        c.give_unless(add_objects(c, sink, alone, 1))
        c.give(finish(c, sink))
    items, count = items_of(c, sink.python, value)
    c.give_if(count < 0)
    with c.if_(set_column(c, sink, count)), c.if_(add_objects(c, sink, items, count)):
        c.give(finish(c, sink))
    c.give_if(rank < 2)
    sink.count = sink.text_size = 0
    with c.loop(0, rank) as axis:
        sink.shape[axis] = -1
    c.give_unless(_add_nested(c, sink, value, 0))
    c.give(finish(c, sink))


@Routine
def read_rows(c: Code, sink: At[Sink], value: Expr, splits: At[abi.Slot]) -> None:
    """Makes the items of all the rows the input, and fills `splits` with where each row starts
    and the last ends. Gives the number of splits."""
    items, count = items_of(c, sink.python, value)
    c.give_if(count < 0)
    starts = At(c, Word, reserve(c, sink.work, splits, 8 * (count + 1)))
    starts[0] = 0
    with c.loop(0, count) as i:
        c.give_unless(_add_row(c, sink, items[i]))
        starts[i + 1] = sink.count
    sink.shape[0] = sink.count
    c.give_if(finish(c, sink), count + 1)
