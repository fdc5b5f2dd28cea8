"""Reads strings inside kernels. Each is an int64 span of a vector of bytes."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from ...ir import spans
from ...ir.scalars import Buffer, Dim, Expr, all_of, as_expr, clamp, const, equal, minimum, select
from ..language.builder import Builder


def span(start: Dim, length: Dim) -> Expr:
    return spans.span(as_expr(start), length)


def span_length(value: Expr) -> Expr:
    return spans.span_parts(value)[1]


class String(NamedTuple):
    data: Buffer
    start: Expr
    length: Expr

    @classmethod
    def at(cls, k: Builder, data: Buffer, value: Expr) -> "String":
        """The string at a span. No span, however it was made, leads outside `data`."""
        value, size = k.let(value), data.shape[0]
        start = k.let(clamp(spans.span_parts(value)[0], 0, size))
        return cls(data, start, k.let(minimum(span_length(value), size - start)))

    @property
    def end(self) -> Expr:
        return self.start + self.length

    def byte(self, offset: Dim) -> Expr:
        """The byte at an offset inside the string, as an int64."""
        return self.data[self.start + offset].astype("int64")

    def peek(self, offset: Expr) -> Expr:
        """A byte at an offset that is not negative, or -1 after the end."""
        return tirx.if_then_else(offset < self.length, self.byte(offset), const(-1))

    def part(self, begin: Dim, end: Dim) -> Expr:
        """The span between two offsets."""
        return span(self.start + begin, end - begin)

    def word(self, offset: Dim, size: int = 8) -> Expr:
        return read_word(self.data, self.start + offset, size)


def read_word(data: Buffer, position: Expr, size: int) -> Expr:
    """A little-endian uint64. A GPU has no unaligned load, and LLVM merges these into one."""
    word = data[position].astype("uint64")
    for i in range(1, size):
        word |= data[position + i].astype("uint64") << const(8 * i, "uint64")
    return word


def for_each_word(k: Builder, length: Expr, visit: Callable[[Expr], None]) -> None:
    """Visits offsets of words that cover a string of 8 bytes or more, and may overlap. They come
    four at a time, so that most strings take one round and the branch is predicted."""
    offset = k.cell(0)
    # Not a counted loop, which LLVM would prepare for long strings.
    with k.while_(offset.peek() < length):
        for step in range(0, 32, 8):
            visit(k.let(minimum(offset.get() + step, length - 8)))
        offset.add(32)


def first_bytes(k: Builder, text: String) -> Expr:
    """A string of under 8 bytes as a uint64, in one load and with no branch on its length."""
    word, size = k.cell(const(0, "uint64")), text.data.shape[0]
    with k.if_(size >= 8):
        start = k.let(minimum(text.start, size - 8))
        word.set(
            read_word(text.data, start, 8) >> (((text.start - start) & 7) * 8).astype("uint64")
        )
    with k.else_(), k.loop(0, text.length) as i:
        word.set(word.get() | text.word(i, 1) << (i * 8).astype("uint64"))
    return k.let(word.get() & ((const(1) << (text.length & 7) * 8) - 1).astype("uint64"))


def are_equal(k: Builder, left: String, right: String) -> Expr:
    same_length, length = k.let(equal(left.length, right.length)), left.length
    difference = k.cell(first_bytes(k, left) ^ first_bytes(k, right))

    def compare(at: Expr) -> None:
        difference.set(difference.get() | left.word(at) ^ right.word(at))

    with k.if_(same_length & (length >= 8)):
        for_each_word(k, length, compare)
    return k.let(same_length & equal(difference.get(), const(0, "uint64")))


def is_before(k: Builder, left: String, right: String) -> Expr:
    """Whether a string comes before another in the order of their bytes."""
    shared, offset = k.let(minimum(left.length, right.length)), k.cell(0)
    difference = k.cell(0)
    with k.while_(all_of(offset.peek() < shared, equal(difference.peek(), 0))):
        difference.set(left.byte(offset.get()) - right.byte(offset.get()))
        offset.add(1)
    return k.let(
        select(equal(difference.get(), 0), left.length - right.length, difference.get()) < 0
    )
