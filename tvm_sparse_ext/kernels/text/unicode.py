"""Decodes and encodes characters, and changes their case. It treats invalid ones as ICU does."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_index,
    const,
    equal,
    negate,
    select,
)
from ...ir.spans import MOST_BYTES
from ...ir.workarounds import divisor
from ..language.builder import Builder, Cell
from ..language.primitives import Primitives
from ..language.stage import opaque
from .spans import String
from .stages import Sink, for_each_string, is_between, rewriting_strings

CODE_POINTS = 0x110000
_REPLACEMENT, _SIGMA, _FINAL_SIGMA = 0xFFFD, 0x3A3, 0x3C2
_CASED, _IGNORABLE = 1, 2
_BLOCK_BITS = 7


def is_continuation(byte: Expr) -> Expr:
    return is_between(byte, 0x80, 0xBF)


def _is_character(code: Expr) -> Expr:
    return all_of(is_between(code, 0, CODE_POINTS - 1), negate(is_between(code, 0xD800, 0xDFFF)))


def decode_utf8(
    k: Builder, text: String, offset: Expr, is_strict: bool = True
) -> tuple[Expr, Expr]:
    """The character at an offset inside the string, or -1, and the bytes that it takes. Unless it
    `is_strict`, any lead byte with enough continuations counts."""
    lead = k.let(text.byte(offset))
    code, length = k.cell(lead), k.cell(1)
    with k.if_(lead >= 0x80):
        wanted = k.let(select(lead >= 0xF0, 4, select(lead >= 0xE0, 3, 2)))
        code.set(select(is_between(lead, 0xC2, 0xF4), lead & (const(0x7F) >> wanted), -1))
        low, high = k.cell(0x80), k.cell(0xBF)
        if is_strict:  # neither a longer form than needed, a surrogate, nor past the last
            low.set(select(equal(lead, 0xE0), 0xA0, select(equal(lead, 0xF0), 0x90, 0x80)))
            high.set(select(equal(lead, 0xED), 0x9F, select(equal(lead, 0xF4), 0x8F, 0xBF)))
        with k.while_(all_of(code.peek() >= 0, length.peek() < wanted)):
            byte = k.let(text.peek(offset + length.get()))
            fits = k.let(all_of(byte >= low.get(), byte <= high.get()))
            code.set(select(fits, code.get() << 6 | byte & 0x3F, -1))
            length.add(fits.astype("int64"))
            low.set(0x80)
            high.set(0xBF)
    return code.get(), length.get()


def _big_endian(k: Builder, text: String, offset: Expr, size: int) -> Expr:
    """The number in `size` bytes at an offset, which is negative if the string ends too soon."""
    return k.let(
        functools.reduce(lambda word, i: word << 8 | text.peek(offset + i), range(size), const(0))
    )


def _decode_utf16(k: Builder, text: String, offset: Expr) -> tuple[Expr, Expr]:
    first, second = (_big_endian(k, text, offset + i, 2) for i in (0, 2))
    opens = k.let(is_between(first, 0xD800, 0xDBFF))
    is_pair = k.let(all_of(opens, is_between(second, 0xDC00, 0xDFFF)))
    code = select(is_pair, 0x10000 + (first - 0xD800) * 0x400 + second - 0xDC00, first)
    length = select(any_of(is_pair, all_of(opens, second < 0)), 4, 2)
    return k.let(select(_is_character(k.let(code)), code, -1)), k.let(length)


def _decode_utf32(k: Builder, text: String, offset: Expr) -> tuple[Expr, Expr]:
    code = _big_endian(k, text, offset, 4)
    return k.let(select(_is_character(code), code, -1)), const(4)


def _encode_utf8(sink: Sink, code: Expr) -> None:
    with sink.k.if_(code < 0x80):
        sink.put(code)
    with sink.k.else_():
        for count, low, high in ((2, 0x80, 0x7FF), (3, 0x800, 0xFFFF), (4, 0x10000, CODE_POINTS)):
            with sink.k.if_(is_between(code, low, high)):
                rest = (code >> 6 * i & 0x3F | 0x80 for i in reversed(range(count - 1)))
                sink.put(code >> 6 * (count - 1) | 0xFF00 >> count & 0xFF, *rest)


def _encode_utf16(sink: Sink, code: Expr) -> None:
    with sink.k.if_(code > 0xFFFF):
        first = 0xD800 + (code - 0x10000 >> 10)
        sink.put(first >> 8, first & 0xFF, 0xDC | code >> 8 & 3, code & 0xFF)
    with sink.k.else_():
        sink.put(code >> 8, code & 0xFF)


def _encode_utf32(sink: Sink, code: Expr) -> None:
    sink.put(*(code >> shift & 0xFF for shift in (24, 16, 8, 0)))


ENCODINGS: dict[str, tuple[Callable[..., tuple[Expr, Expr]], Callable[[Sink, Expr], None]]] = {
    "UTF8": (decode_utf8, _encode_utf8),
    "UTF16BE": (_decode_utf16, _encode_utf16),
    "UTF32BE": (_decode_utf32, _encode_utf32),
}


def _each_character(
    k: Builder,
    text: String,
    emit: Callable[[Expr, Expr], None],
    encoding: str,
    errors: str,
    replacement: int,
    replaces_controls: bool,
) -> Expr:
    """Calls `emit` with each character and its offset, and gives whether all were valid."""
    offset, valid = k.cell(0), k.cell(True)
    with k.while_(offset.peek() < text.length):
        code, length = ENCODINGS[encoding][0](k, text, offset.get())
        is_bad = k.let(code < (0x20 if replaces_controls else 0))
        valid.set(all_of(valid.get(), code >= 0))
        with k.if_(negate(is_bad) if errors == "ignore" else True):
            emit(select(is_bad, replacement, code), offset.get())
        offset.add(length)
    return valid.get()


def count_decoded(data: te.Tensor, spans: te.Tensor, node: str = "", **decoding: Any) -> te.Tensor:
    """The number of characters in each string. The options are those of UnicodeDecode."""

    def visit(k: Primitives, i: Expr, text: String, out: Buffer) -> Expr:
        count = k.cell(0)
        valid = _each_character(k, text, lambda *_: count.add(1), **decoding)
        k.store(out, i, count.get())
        return valid

    fault = "is not validly encoded" if decoding["errors"] == "strict" else ""
    return for_each_string(
        "count_decoded", [data, spans], [(spans.shape, "int64")], visit, 3, fault, node
    )[0]


def decode(
    data: te.Tensor, spans: te.Tensor, splits: te.Tensor, count: Dim, **decoding: Any
) -> list[te.Tensor]:
    """The characters that `count_decoded` has counted, and the offset of each in its string."""

    def visit(
        k: Primitives, i: Expr, text: String, splits: Buffer, codes: Buffer, offsets: Buffer
    ) -> None:
        place = k.cell(splits[i])

        def emit(code: Expr, offset: Expr) -> None:
            k.store(codes, place.get(), code.astype("int32"))
            k.store(offsets, place.get(), offset)
            place.add(1)

        _each_character(k, text, emit, **decoding)

    return for_each_string(
        "decode", [data, spans, splits], [([count], "int32"), ([count], "int64")], visit, 4
    )


def encode(
    codes: te.Tensor,
    splits: te.Tensor,
    rows: Dim,
    encoding: str,
    errors: str,
    replacement: int,
    node: str = "",
) -> list[te.Tensor]:
    """The bytes and the spans of the runs of characters between checked splits."""
    count = codes.shape[0]

    def body(k: Primitives, codes: Buffer, splits: Buffer, out: Buffer, spans: Buffer) -> None:
        def write(row: Expr) -> None:
            sink = Sink(k, out, 4 * splits[row])
            with k.loop(splits[row], splits[row + 1]) as i:
                code = k.cell(as_index(codes[i])).get()
                with k.if_(_is_character(code) if errors == "ignore" else True):
                    ENCODINGS[encoding][1](
                        sink, k.cell(select(_is_character(code), code, replacement)).get()
                    )
            k.store(spans, row, sink.span())

        k.require(4 * count <= MOST_BYTES, "the strings take over 2 GiB")
        if errors == "strict":
            [bad] = k.find(count, lambda i: negate(_is_character(as_index(codes[i]))))
            k.require(bad >= count, "number ", bad, " is not a character")
        k.map([rows], write, 8 + 4 * (count // divisor(rows)))

    return opaque(
        "encode", [codes, splits], [([4 * count], "uint8"), ([rows], "int64")], body, node
    )


def character_table(numbers: np.ndarray) -> np.ndarray:
    """A number for each code point, with equal blocks stored once. It starts with their offsets."""
    padded = np.pad(numbers.astype(np.int32), (0, -len(numbers) % (1 << _BLOCK_BITS)))
    blocks: dict[bytes, int] = {}
    places = [
        blocks.setdefault(row.tobytes(), len(blocks))
        for row in padded.reshape(-1, 1 << _BLOCK_BITS)
    ]
    offsets = len(places) + (np.array(places, np.int32) << _BLOCK_BITS)
    return np.concatenate([offsets, np.frombuffer(b"".join(blocks), np.int32)])


def look_up(table: Buffer, code: Expr) -> Expr:
    """The number that a `character_table` has for a code point."""
    return as_index(table[as_index(table[code >> _BLOCK_BITS]) + (code & (1 << _BLOCK_BITS) - 1)])


@functools.cache
def case_tables(
    case: str, change: Callable[[str, list[str]], list[str]]
) -> tuple[np.ndarray, np.ndarray]:
    """The tables for `lower` or `upper`: a `character_table` of row numbers, and the rows. A row
    has what a character becomes, as three numbers padded with zeros, and how it bears on a sigma
    next to it. `change(case, texts)` shows what to do."""
    # The other planes have no case.
    code_points = itertools.chain(range(1, 0xD800), range(0xE000, 0x20000), range(0xE0000, 0xE0200))
    letters = list(map(chr, code_points))
    contexts = (
        change("lower", [f"{before}{own}{chr(_SIGMA)}" for own in letters]) for before in " a"
    )
    rows: dict[tuple[int, ...], int] = {(0, 0, 0, 0): 0}
    numbers = np.zeros(CODE_POINTS, np.int32)
    for own, changed, *words in zip(letters, change(case, letters), *contexts, strict=True):
        codes = [*map(ord, changed if changed != own else ""), 0, 0, 0][:3]
        alone, after_letter = (word.endswith(chr(_FINAL_SIGMA)) for word in words)
        role = 0
        if alone:
            role = _CASED
        elif after_letter:
            role = _IGNORABLE
        numbers[ord(own)] = rows.setdefault((*codes, role), len(rows))
    return character_table(numbers), np.array(list(rows), np.int32)


def change_case(
    data: te.Tensor,
    spans: te.Tensor,
    starts: te.Tensor,
    size: Dim,
    table: te.Tensor,
    rows: te.Tensor,
    case: str,
) -> list[te.Tensor]:
    """Changes the case of UTF-8 by `case_tables`, in up to three times its bytes. As in TensorFlow,
    a NUL ends a string."""

    def rewrite(sink: Sink, _i: Expr, text: String, table: Buffer, rows: Buffer) -> None:
        k = sink.k

        def read(offset: Cell) -> tuple[Expr, Expr]:
            code, length = decode_utf8(k, text, offset.get())
            offset.set(select(equal(code, 0), text.length, offset.get() + length))
            code = k.let(select(code < 0, _REPLACEMENT, code))
            return code, k.let(look_up(table, code))

        def ends_word(start: Expr) -> Expr:
            ahead, role = k.cell(start), k.cell(_IGNORABLE)
            with k.while_(all_of(ahead.peek() < text.length, equal(role.peek(), _IGNORABLE))):
                role.set(as_index(rows[read(ahead)[1], 3]))
            return negate(equal(role.get(), _CASED))

        offset, before = k.cell(0), k.cell(0)
        with k.while_(offset.peek() < text.length):
            code, row = read(offset)
            changed = k.cell(select(rows[row, 0] > 0, as_index(rows[row, 0]), code))
            place = k.cell(0)
            if case == "lower":
                with k.if_(all_of(equal(code, _SIGMA), equal(before.get(), _CASED))):
                    changed.set(select(ends_word(offset.get()), _FINAL_SIGMA, changed.get()))
                role = k.let(as_index(rows[row, 3]))
                before.set(select(equal(role, _IGNORABLE), before.get(), role))
            with k.while_(changed.peek() > 0):
                _encode_utf8(sink, changed.get())
                place.add(1)
                changed.set(select(place.get() < 3, as_index(rows[row, place.get()]), 0))

    return rewriting_strings(
        "change_case", data, spans, starts, size, rewrite, table, rows, per_byte=6
    )
