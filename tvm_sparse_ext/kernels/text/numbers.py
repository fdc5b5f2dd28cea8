"""Reads numbers and CSV records as TensorFlow does."""

import math
from collections.abc import Callable

import numpy as np
from tvm import te

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    const,
    equal,
    is_float,
    maximum,
    minimum,
    negate,
    select,
)
from ...ir.workarounds import signed
from ..language import scalar
from ..language.builder import Builder
from ..language.primitives import Primitives
from .spans import String
from .stages import Sink, advance, for_each_string, is_between, stripped

_EXACT_POWER = 22  # the highest power of ten that a float64 holds
_HUGE_EXPONENT = 10**10  # no string has the digits to make up for it


class _Scanner:
    def __init__(self, k: Builder, text: String) -> None:
        self.k, self.text, self.position = k, text, k.cell(0)

    def peek(self, ahead: int = 0) -> Expr:
        return self.k.let(self.text.peek(self.position.get() + ahead))

    def accept(self, word: str, applies: Expr | bool = True) -> Expr:
        """Moves past the word, in either case, if it comes next, and gives whether it does."""
        matches = (
            equal(self.peek(i) | (32 if letter.isalpha() else 0), ord(letter))
            for i, letter in enumerate(word)
        )
        found = self.k.let(all_of(applies, *matches))
        self.position.add(select(found, len(word), 0))
        return found

    def sign(self) -> Expr:
        """Moves past a sign, and gives whether it is a minus."""
        is_negative = self.accept("-")
        self.accept("+", negate(is_negative))
        return is_negative

    def digits(self, base: Dim, visit: Callable[[Expr], None]) -> Expr:
        """Calls `visit` with each digit that comes next, and gives their number."""
        k, first = self.k, self.position.get()

        def value() -> Expr:
            byte = self.peek()
            letter = select(is_between(byte | 32, "a", "f"), (byte | 32) - ord("a") + 10, 16)
            return select(is_between(byte, "0", "9"), byte - ord("0"), letter)

        digit = k.cell(value())
        with k.while_(digit.peek() < base):
            visit(digit.get())
            self.position.add(1)
            digit.set(value())
        return k.let(self.position.get() - first)

    def is_done(self) -> Expr:
        return self.position.get() >= self.text.length


def _integer(s: _Scanner, dtype: str) -> tuple[Expr, Expr]:
    """The number, and whether the text is one that fits the type."""
    k, is_negative, limits = s.k, s.sign(), np.iinfo(dtype)
    size, fits = k.cell(const(0, "uint64")), k.cell(True if limits.min else negate(is_negative))
    tenth, last = divmod(int(limits.max), 10)

    def append(digit: Expr) -> None:
        own, edge = size.get(), const(tenth).astype("uint64")
        has_room = any_of(
            own < edge, all_of(equal(own, edge), digit <= last + is_negative.astype("int64"))
        )
        fits.set(all_of(fits.get(), has_room))
        size.set(
            select(has_room, own, const(0, "uint64")) * const(10, "uint64") + digit.astype("uint64")
        )

    count, value = s.digits(10, append), k.let(signed(size.get()))
    value = select(is_negative, scalar.negative(value), value)
    return value.astype(dtype), all_of(fits.get(), count > 0, s.is_done())


def _scaled(k: Builder, digits: Expr, exponent: Expr, is_hexadecimal: Expr) -> Expr:
    """`digits` times a power of ten, or of two. It is correctly rounded where both are exact."""
    value = k.cell(digits.astype("float64"))
    left = k.cell(minimum(maximum(exponent, -exponent), 2000))
    with k.while_(left.peek() > 0):
        factor, step = k.cell(const(1, "float64")), k.let(minimum(left.get(), _EXACT_POWER))
        for bit in range(_EXACT_POWER.bit_length()):
            power = select(
                is_hexadecimal, *(const(base**2**bit, "float64") for base in (2.0, 10.0))
            )
            factor.set(select((step >> bit & 1) > 0, factor.get() * power, factor.get()))
        value.set(select(exponent < 0, value.get() / factor.get(), value.get() * factor.get()))
        left.add(-step)
    return value.get()


def _finite(s: _Scanner) -> tuple[Expr, Expr]:
    """The float64 that decimal or hexadecimal digits spell, and whether they are well formed."""
    k, is_hexadecimal = s.k, s.accept("0x")
    base, weight = k.let(select(is_hexadecimal, 16, 10)), k.let(select(is_hexadecimal, 4, 1))
    digits, exponent, written = k.cell(0), k.cell(0), k.cell(0)

    def append(digit: Expr) -> None:
        is_kept = k.let(digits.get() < 2**58)
        digits.set(select(is_kept, minimum(digits.get(), 2**58) * base + digit, digits.get()))
        exponent.add(select(is_kept, 0, weight))

    count = k.cell(s.digits(base, append))
    with k.if_(s.accept(".")):
        fraction = s.digits(base, append)
        count.add(fraction)
        exponent.add(-fraction * weight)
    with k.if_(any_of(s.accept("e", negate(is_hexadecimal)), s.accept("p", is_hexadecimal))):
        is_negative = s.sign()
        length = s.digits(
            10, lambda digit: written.set(minimum(written.get() * 10 + digit, _HUGE_EXPONENT))
        )
        exponent.add(select(is_negative, -written.get(), written.get()))
        count.set(minimum(count.get(), length))
    return _scaled(k, digits.get(), exponent.get(), is_hexadecimal), count.get() > 0


def _real(s: _Scanner, dtype: str) -> tuple[Expr, Expr]:
    """The floating-point number, and whether the whole text is one."""
    k, is_negative = s.k, s.sign()
    size, valid = k.cell(const(math.inf, "float64")), k.cell(True)
    with k.if_(s.peek() <= ord("9")):
        for cell, value in zip((size, valid), _finite(s), strict=True):
            cell.set(value)
    with k.else_():
        with k.if_(s.accept("inf")):
            s.accept("inity")
        with k.else_():
            size.set(const(math.nan, "float64"))
            valid.set(s.accept("nan"))
            with k.if_(s.accept("(")):
                advance(k, s.position, lambda i: is_word(k.let(s.text.peek(i))))
                valid.set(all_of(valid.get(), s.accept(")")))
    number = select(is_negative, -size.get(), size.get()).astype(dtype)
    return number, all_of(valid.get(), s.is_done())


def is_word(byte: Expr) -> Expr:
    return any_of(
        is_between(byte | 32, "a", "z"), is_between(byte, "0", "9"), equal(byte, ord("_"))
    )


def to_number(
    data: te.Tensor, spans: te.Tensor, dtype: str, allows_empty: bool = False, node: str = ""
) -> te.Tensor:
    """Each string as a number. White space may stand around it."""

    def visit(k: Primitives, i: Expr, text: String, out: Buffer) -> Expr:
        parse = _real if is_float(dtype) else _integer
        value, valid = parse(_Scanner(k, stripped(k, text)), dtype)
        k.store(out, i, value)
        return any_of(valid, all_of(allows_empty, equal(text.length, 0)))

    fault = f"is not a number of type {dtype}"
    return for_each_string(
        "to_number", [data, spans], [(spans.shape, dtype)], visit, 8, fault, node
    )[0]


def _csv_field(s: _Scanner, sink: Sink, delimiter: int, quotes: bool) -> Expr:
    """Copies one field and moves past its delimiter. Gives whether it is well formed."""
    k, quote = s.k, ord('"')
    is_quoted, valid, is_open = s.accept('"', quotes), k.cell(True), k.cell(True)
    with k.while_(is_open.peek()):
        byte = s.peek()
        is_quote = k.let(all_of(quotes, equal(byte, quote)))
        with k.if_(is_quoted):
            following = s.peek(1)
            is_doubled = k.let(all_of(is_quote, equal(following, quote), delimiter != quote))
            is_open.set(all_of(byte >= 0, any_of(negate(is_quote), is_doubled)))
            valid.set(all_of(is_quote, any_of(following < 0, equal(following, delimiter))))
            s.position.add(select(is_quote, 2, 1))
        with k.else_():
            valid.set(any_of(byte < 0, equal(byte, delimiter)))
            is_open.set(negate(any_of(valid.get(), is_quote, equal(byte, 10), equal(byte, 13))))
            s.position.add(1)
        with k.if_(is_open.get()):
            sink.put(byte)
    return valid.get()


def split_csv(
    data: te.Tensor,
    spans: te.Tensor,
    starts: te.Tensor,
    size: Dim,
    width: int,
    delimiter: int,
    quotes: bool,
    allows_more: bool,
    node: str = "",
) -> list[te.Tensor]:
    """The bytes, and the `[width, records]` spans, of the first fields of each record."""

    def visit(
        k: Primitives, i: Expr, text: String, starts: Buffer, out: Buffer, fields: Buffer
    ) -> Expr:
        s, end, count, valid = _Scanner(k, text), k.cell(starts[i]), k.cell(0), k.cell(True)
        with k.while_(all_of(valid.peek(), s.position.peek() < text.length, count.peek() < width)):
            with k.if_(negate(any_of(s.accept("\r"), s.accept("\n")))):
                sink = Sink(k, out, end.get())
                valid.set(_csv_field(s, sink, delimiter, quotes))
                k.store(fields, [count.get(), i], sink.span())
                end.set(sink.end.get())
                count.add(1)
        advance(k, s.position, lambda j: any_of(*(equal(text.peek(j), byte) for byte in b"\r\n")))
        has_last = k.let(equal(text.peek(maximum(text.length - 1, 0)), delimiter))
        with k.if_(count.get() < width):
            k.store(fields, [count.get(), i], 0)
        found = count.get() + has_last.astype("int64")
        fits = found >= width if allows_more else all_of(s.is_done(), equal(found, width))
        return all_of(valid.get(), fits)

    outputs = [([size], "uint8"), ([width, spans.shape[0]], "int64")]
    fault = f"is not a CSV record of {width} fields, or has a stray quote or line break"
    return for_each_string("split_csv", [data, spans, starts], outputs, visit, 4, fault, node)
