"""Reads the wire format of protocol buffers, and the fields of any message."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import te, tirx

from ...ir.scalars import Buffer, Dim, Expr, all_of, any_of, const, equal, minimum, negate, select
from ...ir.workarounds import rarely, signed
from ..language.builder import Builder
from ..language.primitives import Primitives
from .spans import String, span
from .stages import for_each_string

VARINT, FIXED_64, WITH_LENGTH, _GROUP, _GROUP_END, FIXED_32 = range(6)


class WireReader:
    """Reads the wire format. A fault sets `bad` and moves to the end, so every loop stops."""

    def __init__(self, k: Builder, data: Buffer) -> None:
        k.hides_values = True
        self.k, self.data, self.position, self.bad = k, data, k.cell(0), k.cell(False)

    def require(self, condition: Expr, end: Expr) -> None:
        with self.k.if_(negate(condition)):
            self.bad.set(const(True, "bool"))
            self.position.set(end)

    def peek(self, end: Expr) -> Expr:
        here = self.position.get()
        return self.k.let(tirx.if_then_else(here < end, self.data[here].astype("int64"), const(-1)))

    def expect(self, tag: int, end: Expr) -> None:
        found = self.peek(end)
        self.position.add(1)
        self.require(equal(found, tag), end)

    def varint(self, end: Expr) -> Expr:
        k = self.k
        value = k.cell(self.peek(end))
        self.position.add(1)
        with k.if_(rarely((value.get() & 128) > 0)):  # a longer one, or the end
            word = k.cell((value.get() & 127).astype("uint64"))
            shift, byte = k.cell(7), k.cell(value.get())
            with k.while_(byte.peek() >= 128):
                byte.set(select(shift.get() < 64, self.peek(end), -1))
                self.position.add(1)
                bits = (byte.get() & 127).astype("uint64") << (shift.get() & 63).astype("uint64")
                word.set(word.get() | bits)
                shift.add(7)
            self.require(byte.get() >= 0, end)
            value.set(signed(word.get()))
        return value.get()

    def end_of(self, length: Dim, end: Expr) -> Expr:
        """Where the next `length` bytes end."""
        fits = self.k.let(all_of(length >= 0, length <= end - self.position.get()))
        self.require(fits, end)
        return self.k.let(self.position.get() + select(fits, length, 0))

    def skip(self, length: Dim, end: Expr) -> Expr:
        """Moves past the next `length` bytes, and gives their span."""
        stop = self.end_of(length, end)
        start = self.position.get()
        self.position.set(stop)
        return self.k.let(span(start, stop - start))

    @contextmanager
    def fields(self, end: Expr) -> Iterator[Expr]:
        """Repeats until the end of the message that starts here with its length."""
        stop = self.end_of(self.varint(end), end)
        with self.k.while_(self.position.peek() < stop):
            yield stop

    def skip_field(self, end: Expr) -> None:
        self.skip_value(self.k.let(self.varint(end) & 7), end)

    def skip_value(self, wire_type: Expr, end: Expr) -> None:
        k = self.k
        length = k.cell(
            select(equal(wire_type, FIXED_64), 8, select(equal(wire_type, FIXED_32), 4, -1))
        )
        with k.if_(any_of(equal(wire_type, VARINT), equal(wire_type, WITH_LENGTH))):
            length.set(select(equal(wire_type, WITH_LENGTH), self.varint(end), 0))
        self.skip(length.get(), end)

    def value(self, wire_type: int, end: Expr) -> Expr:
        """The bits of a number, or the span of a string, as an int64."""
        if wire_type == VARINT:
            return self.varint(end)
        if wire_type == WITH_LENGTH:
            return self.skip(self.varint(end), end)
        k, size = self.k, 4 if wire_type == FIXED_32 else 8
        bytes_, bits = String.at(k, self.data, self.skip(const(size), end)), k.cell(0)
        with k.if_(equal(bytes_.length, size)):
            bits.set(signed(bytes_.word(0, size)))
        return bits.get()


Field = Sequence[int]
"""The number of a field, its wire type, and whether it is repeated."""


def _each_value(
    k: Builder, message: String, fields: Sequence[Field], visit: Callable[[int, Expr], None]
) -> Expr:
    """Calls `visit` with the place of a field and each of its values. Gives whether the message is
    well formed. Fields of another wire type are skipped, as are groups."""
    reader, end, depth = WireReader(k, message.data), k.let(message.end), k.cell(0)
    reader.position.set(message.start)
    with k.while_(reader.position.peek() < end):
        tag = k.let(reader.varint(end) & const(2**32 - 1))
        number, found, is_read = k.let(tag >> 3), k.let(tag & 7), k.cell(False)
        depth.add(equal(found, _GROUP).astype("int64") - equal(found, _GROUP_END).astype("int64"))
        reader.require(all_of(number > 0, depth.get() >= 0), end)
        for place, (own, wire_type, _) in enumerate(fields):
            is_packed = k.let(all_of(equal(found, WITH_LENGTH), wire_type != WITH_LENGTH))
            fits = any_of(equal(found, wire_type), is_packed)
            with k.if_(all_of(equal(number, own), equal(depth.get(), 0), fits)):
                stop = k.cell(end)
                with k.if_(is_packed):
                    stop.set(reader.end_of(reader.varint(end), end))
                more = k.cell(any_of(negate(is_packed), reader.position.get() < stop.get()))
                with k.while_(more.peek()):
                    visit(place, reader.value(wire_type, stop.get()))
                    more.set(all_of(is_packed, reader.position.get() < stop.get()))
                is_read.set(const(True, "bool"))
        with k.if_(negate(any_of(is_read.get(), equal(found, _GROUP), equal(found, _GROUP_END)))):
            reader.skip_value(found, end)
    return all_of(negate(reader.bad.get()), equal(depth.get(), 0))


def count_fields(
    data: te.Tensor, spans: te.Tensor, fields: Sequence[Field], node: str = ""
) -> te.Tensor:
    """Checks the messages, and gives the number of values that each has for each field."""

    def visit(k: Primitives, i: Expr, message: String, out: Buffer) -> Expr:
        counts = [k.cell(0) for _ in fields]
        valid = _each_value(k, message, fields, lambda place, _: counts[place].add(1))
        for place, (count, (*_, repeats)) in enumerate(zip(counts, fields, strict=True)):
            k.store(out, [i, place], count.get() if repeats else minimum(count.get(), 1))
        return valid

    outputs, fault = [([spans.shape[0], len(fields)], "int64")], "is a malformed or cut off message"
    return for_each_string("count_fields", [data, spans], outputs, visit, 2, fault, node)[0]


def read_field(data: te.Tensor, spans: te.Tensor, width: Dim, field: Field) -> te.Tensor:
    """A row of `width` for each message, of what `WireReader.value` gives and then zeros. Values
    beyond that replace the last."""

    def visit(k: Primitives, i: Expr, message: String, out: Buffer) -> None:
        count = k.cell(0)

        def store(_place: int, value: Expr) -> None:
            k.store(out, [i, minimum(count.get(), width - 1)], value)
            count.add(1)

        _each_value(k, message, [field], store)
        with k.loop(count.get(), width) as column:
            k.store(out, [i, column], 0)

    return for_each_string(
        "read_field", [data, spans], [([spans.shape[0], width], "int64")], visit
    )[0]
