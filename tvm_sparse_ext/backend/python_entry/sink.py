"""Collects the elements of one input. Each routine here gives whether it could."""

from ctypes import POINTER, Structure

from ...ir.scalars import Expr, all_of, any_of, const, equal
from ...runtime.native.abi import Interpreter, Slot, Spec, Words, fields
from ..code import At, Code, Routine
from ..services.frames import STRING
from ..services.memory import reserve
from ..services.records import Workspace
from .numbers import narrow, wide_type

MOST_ELEMENTS = 1 << 48


class Sink(Structure):
    """An input while it is read. Numbers are collected in their wide type in `items`, and then
    narrowed into `other`. Strings have their ends in `items` and their text in `other`. `shape`
    lies in the frame."""

    _fields_ = [
        *fields(python=POINTER(Interpreter), work=POINTER(Workspace), spec=POINTER(Spec)),
        *fields("wide", "count", "text_size", items=POINTER(Slot), other=POINTER(Slot)),
        *fields(shape=Words),
    ]


def add_items(c: Code, sink: At[Sink], count: Expr) -> Expr:
    """The address for this many more words."""
    c.give_if(count > MOST_ELEMENTS)
    used = c.let(8 * sink.count)
    sink.count += count
    return c.let(reserve(c, sink.work, sink.items, used + 8 * count, used) + used)


def text_room(c: Code, sink: At[Sink], size: Expr) -> Expr:
    """The address for this many more bytes of text."""
    used = sink.text_size
    return c.let(reserve(c, sink.work, sink.other, used + size, used) + used)


def add_text(c: Code, sink: At[Sink], text: Expr, size: Expr) -> Expr:
    """Appends to the text, and gives where that now ends."""
    c.invoke("memcpy", text_room(c, sink, size), text, size)
    sink.text_size += size
    return sink.text_size


def add_bytes(c: Code, sink: At[Sink], text: Expr, size: Expr) -> Expr:
    """`add_text` for the text of a `bytes`. A short one takes no call, and no branch on its size:
    the word that ends with it is all part of the object."""
    with c.if_(size <= 8):
        word = c.read(text + size - 8).astype("uint64") >> ((64 - 8 * size) & 63).astype("uint64")
        c.write(text_room(c, sink, const(8)), word)
        sink.text_size += size
    with c.else_():
        add_text(c, sink, text, size)
    return sink.text_size


def set_data(c: Code, sink: At[Sink], address: Expr) -> None:
    sink.shape[-1] = address


def set_text(c: Code, sink: At[Sink], address: Expr, size: Expr) -> None:
    rank = sink.spec.rank
    sink.shape[rank], sink.shape[rank + 1] = address, size


def start(c: Code, sink: At[Sink]) -> None:
    sink.count, sink.text_size, sink.wide = 0, 0, wide_type(sink.spec.type)


@Routine
def take_wide(c: Code, sink: At[Sink], numbers: Expr, count: Expr) -> None:
    """Makes aligned numbers of the wide type the input's data."""
    spec = sink.spec
    with c.if_(equal(spec.type, sink.wide)):
        set_data(c, sink, numbers)
        c.give(True)
    target = reserve(c, sink.work, sink.other, count * spec.item_bytes)
    set_data(c, sink, target)
    c.give(narrow(c, numbers, spec.type, target, count))


@Routine
def finish(c: Code, sink: At[Sink]) -> None:
    """Makes what has been collected the input's data."""
    items = reserve(c, sink.work, sink.items, 0)
    with c.if_(equal(sink.spec.type, STRING)):
        set_data(c, sink, items)
        set_text(c, sink, reserve(c, sink.work, sink.other, 0), sink.text_size)
        c.give(True)
    c.give(take_wide(c, sink, items, sink.count))


@Routine
def set_column(c: Code, sink: At[Sink], count: Expr) -> None:
    """Gives the input the shape of a plain column, which also does for `[?, 1]`."""
    spec = sink.spec
    c.give_if(spec.rank < 1)
    sink.shape[0] = count
    with c.loop(1, spec.rank) as axis:
        c.give_unless(equal(spec.shape[axis], 1))
        sink.shape[axis] = 1
    c.give(True)


def is_aligned(address: Expr, size: Expr) -> Expr:
    return equal(address & (size - 1), 0)


def is_usable(sink: At[Sink], type: Expr, data: Expr) -> Expr:
    """Whether neighbouring numbers of this type can go to `take_numbers` as they are."""
    spec = sink.spec
    is_own = all_of(equal(type, spec.type), is_aligned(data, spec.item_bytes))
    is_wide = all_of(equal(type, sink.wide), is_aligned(data, 8), ~equal(spec.type, STRING))
    return any_of(is_own, is_wide)


@Routine
def take_numbers(c: Code, sink: At[Sink], type: Expr, data: Expr, count: Expr) -> None:
    with c.if_(equal(type, sink.spec.type)):
        set_data(c, sink, data)
        c.give(True)
    c.give(take_wide(c, sink, data, count))
