"""Kernels that cut strings up and lay them out again. Each takes a vector of spans."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_index,
    clamp,
    const,
    equal,
    maximum,
    minimum,
    negate,
    select,
)
from ...ir.spans import MOST_BYTES
from ..language.builder import Builder, Cell
from ..language.primitives import Primitives
from ..language.stage import opaque
from .spans import String, span
from .stages import Sink, advance, for_each_string, is_between, rewriting_strings, stripped
from .unicode import is_continuation

_CASES = {"lower": "AZ", "upper": "az"}


def lay_out(
    data: te.Tensor,
    spans: te.Tensor,
    starts: te.Tensor,
    size: Dim,
    separator: Sequence[int] = (),
    case: str = "",
) -> list[te.Tensor]:
    """Copies each string to its start, with the separator behind it, and in ASCII's lower or upper
    `case` if that is given. Strings that follow each other are thereby joined."""

    def change(byte: Expr) -> Expr:
        if not case:
            return byte
        return select(is_between(byte, *_CASES[case]), byte ^ const(32, "uint8"), byte)

    def rewrite(sink: Sink, _i: Expr, text: String) -> None:
        sink.copy(text, 0, text.length, change)
        sink.put(*separator)

    return rewriting_strings("lay_out", data, spans, starts, size, rewrite, per_byte=1)


def strip(data: te.Tensor, spans: te.Tensor) -> te.Tensor:
    """The spans without the white space at their ends."""

    def visit(k: Primitives, i: Expr, text: String, out: Buffer) -> None:
        kept = stripped(k, text)
        k.store(out, i, span(kept.start, kept.length))

    return for_each_string("strip", [data, spans], [(spans.shape, "int64")], visit, 0)[0]


def count_characters(data: te.Tensor, spans: te.Tensor) -> te.Tensor:
    """The number of bytes in each string that do not continue a character of UTF-8."""

    def visit(k: Primitives, i: Expr, text: String, out: Buffer) -> None:
        count = k.cell(0)
        with k.loop(0, text.length) as j:
            count.add(negate(is_continuation(text.byte(j))).astype("int64"))
        k.store(out, i, count.get())

    return for_each_string("count_characters", [data, spans], [(spans.shape, "int64")], visit, 1)[0]


def _skip_characters(k: Builder, text: String, position: Cell, count: Expr, step: int) -> Expr:
    """Moves on or back by characters of UTF-8, and gives whether there were that many."""
    left = k.cell(count)

    def can_move() -> Expr:
        return position.peek() < text.length if step > 0 else position.peek() > 0

    with k.while_(all_of(left.peek() > 0, can_move())):
        position.add(step)
        advance(k, position, lambda i: all_of(i > 0, is_continuation(k.let(text.peek(i)))), step)
        left.add(-1)
    return equal(left.get(), 0)


def substring(
    data: te.Tensor,
    spans: te.Tensor,
    first: te.Tensor,
    lengths: te.Tensor,
    in_bytes: bool,
    node: str = "",
) -> te.Tensor:
    """TensorFlow's Substr, with a position and a length for each string."""

    def visit(
        k: Primitives, i: Expr, text: String, first: Buffer, lengths: Buffer, out: Buffer
    ) -> Expr:
        size = text.length
        place, length = (
            k.let(clamp(as_index(x[i]), -MOST_BYTES - 1, MOST_BYTES + 1)) for x in (first, lengths)
        )
        if in_bytes:
            start = k.let(clamp(select(place < 0, place + size, place), 0, size))
            k.store(
                out, i, text.part(start, select(length < 0, size, minimum(start + length, size)))
            )
            return all_of(place >= -size, place <= size)
        begin, end, valid = k.cell(0), k.cell(size), k.cell(True)
        with k.if_(place >= 0):
            valid.set(_skip_characters(k, text, begin, place, 1))
            end.set(begin.get())
            _skip_characters(k, text, end, length, 1)
        with k.else_():
            behind = k.let(maximum(-place - length, 0))
            has_end = k.let(_skip_characters(k, text, end, behind, -1))
            begin.set(end.get())
            valid.set(all_of(has_end, _skip_characters(k, text, begin, -place - behind, -1)))
        k.store(out, i, text.part(begin.get(), end.get()))
        return valid.get()

    operands, fault = [data, spans, first, lengths], "is too short for its position"
    outputs = [(spans.shape, "int64")]
    return for_each_string("substring", operands, outputs, visit, 1, fault, node)[0]


def _each_token(
    k: Builder,
    text: String,
    emit: Callable[[Expr], None],
    separator: Sequence[int],
    way: str,
    most: int = -1,
) -> None:
    """Calls `emit` with the span of each token.

    The `way` is `whole` for a separator of several bytes, `any` for any one of them, and `words`
    for runs of them. After `most` tokens, if that is positive, the rest is one more.
    """
    position, count, size = k.cell(0), k.cell(0), text.length
    if not separator:
        with k.loop(0, size) as i:
            emit(text.part(i, i + 1))
        return

    def separates(i: Expr) -> Expr:
        if way == "whole":
            return all_of(*(equal(text.peek(i + j), byte) for j, byte in enumerate(separator)))
        own = k.let(text.peek(i))
        return any_of(*(equal(own, byte) for byte in separator))

    def skip_run() -> None:
        if way == "words":
            advance(k, position, separates)

    skip_run()
    more = k.cell(True if way == "whole" else position.get() < size)
    with k.while_(more.peek()):
        start, is_rest = position.get(), k.let(equal(count.get(), most) if most > 0 else False)
        position.set(select(is_rest, size, start))
        advance(k, position, lambda i: all_of(i < size, negate(separates(i))))
        emit(text.part(start, position.get()))
        count.add(1)
        if way == "words":
            skip_run()
            more.set(any_of(position.get() < size, equal(count.get(), most) if most > 0 else False))
        else:
            more.set(position.get() < size)
            position.add(len(separator) if way == "whole" else 1)


def count_tokens(data: te.Tensor, spans: te.Tensor, **splitting: Any) -> te.Tensor:
    """The number of tokens that each string splits into. See `_each_token` for the options."""

    def visit(k: Primitives, i: Expr, text: String, out: Buffer) -> None:
        count = k.cell(0)
        _each_token(k, text, lambda _: count.add(1), **splitting)
        k.store(out, i, count.get())

    return for_each_string("count_tokens", [data, spans], [(spans.shape, "int64")], visit, 3)[0]


def split_tokens(
    data: te.Tensor, spans: te.Tensor, splits: te.Tensor, count: Dim, **splitting: Any
) -> te.Tensor:
    """The spans of the tokens that `count_tokens` has counted."""

    def visit(k: Primitives, i: Expr, text: String, splits: Buffer, out: Buffer) -> None:
        place = k.cell(splits[i])

        def emit(token: Expr) -> None:
            k.store(out, place.get(), token)
            place.add(1)

        _each_token(k, text, emit, **splitting)

    return for_each_string("split_tokens", [data, spans, splits], [([count], "int64")], visit, 3)[0]


def ngram_spans(
    starts: te.Tensor,
    rows: te.Tensor,
    splits: te.Tensor,
    count: Dim,
    widths: Sequence[int],
    pads: Sequence[int],
    gap: int,
) -> te.Tensor:
    """The n-grams of tokens that `lay_out` has put at `starts`, with `gap` bytes between them.

    `rows` are the tokens' splits, and `splits` those of the result. Each row has been padded as
    the widest n-gram needs. One that is too short for any, and has room for one, is taken whole.
    """

    def body(k: Primitives, starts: Buffer, rows: Buffer, splits: Buffer, out: Buffer) -> None:
        def fill(row: Expr) -> None:
            place, end = k.cell(splits[row]), k.let(splits[row + 1])

            def emit(first: Expr, stop: Expr) -> None:
                with k.if_(place.get() < end):
                    k.store(
                        out, place.get(), span(starts[first], starts[stop] - starts[first] - gap)
                    )
                    place.add(1)

            for width, pad in zip(widths, pads, strict=True):
                unused = max(pads) - pad
                with k.loop(rows[row] + unused, rows[row + 1] - unused - width + 1) as first:
                    emit(first, first + width)
            emit(rows[row], rows[row + 1])

        k.map([rows.shape[0] - 1], fill, 4 + 2 * (count // rows.shape[0]))

    return opaque("ngram_spans", [starts, rows, splits], [([count], "int64")], body)[0]


def leading_bytes(data: te.Tensor, spans: te.Tensor, width: Dim) -> te.Tensor:
    """A row of `width` bytes for each string, which is cut off or padded with zeros."""

    def visit(k: Primitives, i: Expr, text: String, out: Buffer) -> None:
        kept = k.let(minimum(text.length, width))
        with k.loop(0, kept) as j:
            k.store(out, [i, j], text.data[text.start + j])
        with k.loop(kept, width) as j:
            k.store(out, [i, j], 0)

    return for_each_string(
        "leading_bytes", [data, spans], [([spans.shape[0], width], "uint8")], visit, 1
    )[0]
