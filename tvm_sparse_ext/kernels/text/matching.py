"""Matches and replaces regular expressions, with the tables of an `Automaton`."""

import functools
from collections.abc import Sequence
from typing import Any

from tvm import te

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_index,
    equal,
    maximum,
    negate,
    select,
)
from ..language.builder import Builder
from ..language.primitives import Primitives
from .automaton import READER_BITS, Beside
from .patterns import INVALID, LOOSE, MOST_CHARACTERS
from .spans import String
from .stages import Sink, advance, for_each_string, rewriting_strings
from .unicode import decode_utf8, is_continuation, look_up

Rewrite = Sequence[int]
"""What replaces a match: bytes, -1 for the match itself, and -2 and on for the marked groups."""


def _character(k: Builder, text: String, offset: Expr) -> tuple[Expr, Expr]:
    """The character at an offset as RE2 reads it, or its stand-in, and the bytes that it takes."""
    code, length = decode_utf8(k, text, offset, is_strict=False)
    least = select(equal(length, 4), 0x10000, select(equal(length, 3), 0x800, 0))
    code = k.let(select(code < 0, INVALID, select(any_of(code < least, code > LOOSE), LOOSE, code)))
    return code, k.let(select(equal(code, INVALID), 1, length))


def scan_pattern(
    data: te.Tensor,
    spans: te.Tensor,
    starts: te.Tensor,
    size: Dim,
    symbols: te.Tensor,
    sides: te.Tensor,
    backward: te.Tensor,
    side_count: int,
) -> te.Tensor:
    """For each position of each string, its end included, `state * side_count + side`."""

    def visit(k: Primitives, i: Expr, text: String, starts: Buffer, *rest: Buffer) -> None:
        symbols, sides, backward, out = rest
        first, state = k.let(starts[i]), k.cell(0)
        with k.loop(0, text.length) as back:
            offset = k.let(text.length - 1 - back)
            byte = k.let(text.byte(offset))
            side = as_index(sides[byte]) if side_count > 1 else 0
            k.store(out, first + offset + 1, (state.get() * side_count + side).astype("int32"))
            symbol = k.cell(look_up(symbols, byte & 0x7F))
            with k.if_(byte >= 0x80):
                lead = k.cell(offset)
                advance(
                    k,
                    lead,
                    lambda j: all_of(j > maximum(offset - 3, 0), is_continuation(text.byte(j))),
                    -1,
                )
                code, length = _character(k, text, lead.get())
                is_first, is_inside = equal(lead.get(), offset), lead.get() + length > offset
                own = k.let(look_up(symbols, k.let(select(is_first, code, INVALID))))
                symbol.set(select(all_of(is_inside, negate(is_first)), backward.shape[1] - 1, own))
            state.set(as_index(backward[state.get(), symbol.get()]))
        k.store(
            out, first, (state.get() * side_count + int(Beside.EDGE) % side_count).astype("int32")
        )

    operands = [data, spans, starts, symbols, sides, backward]
    return for_each_string("scan_pattern", operands, [([size], "int32")], visit, 6)[0]


def _replace(
    sink: Sink,
    i: Expr,
    text: String,
    starts: Buffer,
    rows: Buffer,
    forward: Buffer,
    rewrite: Rewrite,
    is_global: bool,
) -> None:
    k, first = sink.k, sink.k.let(starts[i])
    mark_count = max(0, -2 * (min(rewrite, default=0) + 1))  # two for each marked group
    position, last_end = k.cell(0), k.cell(-1)

    def way(offset: Expr, reader: Dim) -> Expr:
        return k.let(as_index(forward[as_index(rows[first + offset]), reader]))

    def follow(begin: Expr) -> list[Expr]:
        """Where the match starts and ends, and then each group."""
        end, reader = k.cell(begin - 1), k.cell(-1)
        marks = [k.cell(0) for _ in range(mark_count)]
        with k.while_(negate(equal(reader.peek(), 0))):
            end.add(1)
            taken = way(end.get(), maximum(reader.get(), 0))
            for bit, mark in enumerate(marks, READER_BITS):
                mark.set(select((taken >> bit & 1) > 0, end.get(), mark.get()))
            reader.set(taken & MOST_CHARACTERS)
        return [begin, end.get(), *(mark.get() for mark in marks)]

    with k.while_(position.peek() <= text.length):
        here = position.get()
        with k.if_(any_of(way(here, 0) < 0, all_of(not is_global, last_end.get() >= 0))):
            with k.if_(here < text.length):
                sink.put(text.byte(here))
            position.add(1)
        with k.else_():
            ends = follow(here)
            with k.if_(equal(ends[1], last_end.get())):  # an empty match cannot follow another
                position.add(1)
                with k.if_(here < text.length):
                    code, length = _character(k, text, here)
                    position.set(here + select(code < LOOSE, length, 1))
                    sink.copy(text, here, position.get())
            with k.else_():
                for piece in rewrite:
                    if piece < 0:
                        group = -1 - piece
                        sink.copy(text, ends[2 * group], ends[2 * group + 1])
                    else:
                        sink.put(piece)
                position.set(ends[1])
                last_end.set(ends[1])


def replaced_lengths(
    data: te.Tensor, spans: te.Tensor, *scanned: te.Tensor, **options: Any
) -> te.Tensor:
    """The length of each result of `replace_matches`."""

    def visit(k: Primitives, i: Expr, text: String, *buffers: Buffer) -> None:
        sink = Sink(k)
        _replace(sink, i, text, *buffers[:-1], **options)
        k.store(buffers[-1], i, sink.end.get())

    return for_each_string(
        "replaced_lengths", [data, spans, *scanned], [(spans.shape, "int64")], visit, 4
    )[0]


def replace_matches(
    data: te.Tensor,
    spans: te.Tensor,
    starts: te.Tensor,
    size: Dim,
    *scanned: te.Tensor,
    **options: Any,
) -> list[te.Tensor]:
    """RE2's replacement, by a `rewrite`, of the first match or, if it `is_global`, of each.

    `scanned` is the starts and the result of `scan_pattern`, and `forward` as a matrix.
    """
    replace = functools.partial(_replace, **options)
    return rewriting_strings(
        "replace_matches", data, spans, starts, size, replace, *scanned, per_byte=4
    )
