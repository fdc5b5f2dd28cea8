"""Kernels on strings, each of which takes a vector of bytes and a tensor of spans of it."""

import functools
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    any_of,
    as_expr,
    const,
    equal,
    maximum,
    negate,
    outside,
    product,
    select,
)
from ...ir.spans import MOST_BYTES
from ...ir.workarounds import signed
from ..language.primitives import Primitives
from ..language.stage import injective, opaque
from .farmhash import Hasher
from .spans import String, are_equal, span, span_length
from .stages import advance

DIGITS = 20
"""The most characters that an integer takes."""

HASH_COST = 16


def _each(k: Primitives, out: Buffer, value: Callable[[Expr], Expr], cost: int) -> None:
    flat = k.flat(out)
    k.map(flat.shape, lambda i: k.store(flat, i, value(i)), cost)


def string_spans(data: te.Tensor, ends: te.Tensor, node: str = "") -> te.Tensor:
    """The spans of strings that lie end to end in `data`, after checking their `ends`."""
    count, size = product(ends.shape), data.shape[0]

    def body(k: Primitives, ends: Buffer, _data: Buffer, out: Buffer) -> None:
        flat = k.flat(ends)

        def start(i: Expr) -> Expr:
            return select(i > 0, flat[maximum(i - 1, 0)], 0)

        k.require(size <= MOST_BYTES, "the strings take ", size, " bytes, over the limit of 2 GiB")
        [bad] = k.find(count, lambda i: any_of(flat[i] < start(i), flat[i] > size))
        k.require(bad >= count, "string ", bad, " ends before its start or after the bytes")
        _each(k, out, lambda i: span(start(i), flat[i] - start(i)), 1)

    return opaque("string_spans", [ends, data], [(ends.shape, "int64")], body, node)[0]


def string_ends(spans: te.Tensor) -> list[te.Tensor]:
    """The bytes that the strings take together, and where each then ends."""
    count = product(spans.shape)

    def body(k: Primitives, spans: Buffer, size: Buffer, ends: Buffer) -> None:
        flat, out = k.flat(spans), k.flat(ends)
        k.total(count, lambda i: span_length(flat[i]), lambda total: k.store(size, 0, total))
        k.scan(
            count,
            lambda i: span_length(flat[i]),
            lambda i, before: k.store(out, i, before + span_length(flat[i])),
        )

    return opaque("string_ends", [spans], [([1], "int64"), (spans.shape, "int64")], body)


def join_strings(data: te.Tensor, spans: te.Tensor, ends: te.Tensor, size: Dim) -> te.Tensor:
    """The bytes of the strings end to end, at the `ends` that `string_ends` gave."""

    def body(k: Primitives, data: Buffer, spans: Buffer, ends: Buffer, out: Buffer) -> None:
        flat, stops = k.flat(spans), k.flat(ends)

        def copy(i: Expr) -> None:
            text, start = String.at(k, data, flat[i]), k.let(stops[i] - span_length(flat[i]))
            with k.loop(0, text.length) as j:
                k.store(out, start + j, data[text.start + j])

        k.map(flat.shape, copy, HASH_COST)

    return opaque("join_strings", [data, spans, ends], [([size], "uint8")], body)[0]


def equal_strings(
    data: te.Tensor, other_data: te.Tensor, spans: te.Tensor, other_spans: te.Tensor
) -> te.Tensor:
    def body(k: Primitives, a: Buffer, x: Buffer, b: Buffer, y: Buffer, out: Buffer) -> None:
        x, y = k.flat(x), k.flat(y)
        _each(k, out, lambda i: are_equal(k, String.at(k, a, x[i]), String.at(k, b, y[i])), 4)

    operands = [data, spans, other_data, other_spans]
    return opaque("equal_strings", operands, [(spans.shape, "bool")], body)[0]


def in_buckets(hashed: Expr, buckets: int) -> Expr:
    """A uint64 as an int64: below `buckets`, or with all its bits if that is zero."""
    return signed(tirx.truncmod(hashed, const(buckets).astype("uint64")) if buckets else hashed)


def fingerprint(data: te.Tensor, spans: te.Tensor) -> te.Tensor:
    def body(k: Primitives, data: Buffer, spans: Buffer, out: Buffer) -> None:
        flat, hasher = k.flat(spans), Hasher(k)
        _each(k, out, lambda i: signed(hasher.fingerprint(String.at(k, data, flat[i]))), HASH_COST)

    return opaque("fingerprint", [data, spans], [(spans.shape, "int64")], body)[0]


def modulo(hashes: te.Tensor, buckets: int) -> te.Tensor:
    """The bucket of each hash, whose bits are those of a uint64."""
    return injective(
        "modulo",
        hashes.shape,
        lambda *i: in_buckets(tirx.reinterpret("uint64", as_expr(hashes(*i))), buckets),
    )


def as_string(numbers: te.Tensor) -> list[te.Tensor]:
    """Each integer in decimal, at the end of a slot of its own."""
    size, is_signed = product(numbers.shape) * DIGITS, str(numbers.dtype).startswith("int")

    def body(k: Primitives, numbers: Buffer, data: Buffer, spans: Buffer) -> None:
        flat = k.flat(numbers)

        def write(i: Expr) -> Expr:
            end = k.let((i + 1) * DIGITS)
            start = k.cell(end)
            k.prepend_number(data, start, flat[i].astype("int64").astype("uint64"), is_signed)
            return span(start.get(), end - start.get())

        k.require(size <= MOST_BYTES, "there are too many numbers to write as strings")
        _each(k, spans, write, HASH_COST)

    return opaque("as_string", [numbers], [([size], "uint8"), (numbers.shape, "int64")], body)


def cross_counts(rows: Sequence[te.Tensor], batch: Dim) -> list[te.Tensor]:
    """Where each row starts in each feature, and how many combinations it has."""

    def body(k: Primitives, *buffers: Buffer) -> None:
        *features, starts, counts = buffers
        own_starts = k.scratch([batch + 1], "int64")

        def locate(place: int, own: Buffer) -> None:
            # TensorFlow ignores all from the first row that is out of order.
            [usable] = k.find(
                own.shape[0],
                lambda i: any_of(outside(own[i], batch), own[i] < own[maximum(i - 1, 0)]),
            )
            k.segment_starts(usable, own.__getitem__, batch, own_starts)
            k.map([batch + 1], lambda row: k.store(starts, [place, row], own_starts[row]))

        def combinations(row: Expr) -> Expr:
            count = const(1)
            for place in range(len(features)):  # saturating, at more than fits in memory
                length = tirx.min(starts[place, row + 1] - starts[place, row], const(2**31))
                count = k.let(tirx.min(count * length, const(2**31)))
            return count

        for place, own in enumerate(features):
            locate(place, own)
        _each(k, counts, combinations, len(features))

    outputs = [([len(rows), batch + 1], "int64"), ([batch], "int64")]
    return opaque("cross_counts", rows, outputs, body)


def _members(
    k: Primitives, features: Sequence[Buffer], starts: Buffer, indices: Buffer, i: Expr
) -> list[Expr]:
    """The values in the combination at one (row, column). The last feature varies fastest."""
    row, rest, members = k.let(indices[i, 0]), k.let(indices[i, 1]), []
    for place in reversed(range(len(features))):
        first = k.let(starts[place, row])
        length = k.let(maximum(starts[place, row + 1] - first, 1))
        members.append(features[place][first + tirx.truncmod(rest, length)])
        rest = k.let(tirx.truncdiv(rest, length))
    return members[::-1]


def cross_members(values: Sequence[te.Tensor], starts: te.Tensor, indices: te.Tensor) -> te.Tensor:
    """A row of int64 values for each of the combinations that `cross_counts` has counted."""

    def body(k: Primitives, starts: Buffer, indices: Buffer, *buffers: Buffer) -> None:
        def fill(i: Expr) -> None:
            for place, member in enumerate(_members(k, buffers[:-1], starts, indices, i)):
                k.store(buffers[-1], [i, place], member)

        k.map(indices.shape[:1], fill, HASH_COST)

    output = [indices.shape[0], len(values)], "int64"
    return opaque("cross_members", [starts, indices, *values], [output], body)[0]


def cross_hashes(
    values: Sequence[te.Tensor],
    starts: te.Tensor,
    indices: te.Tensor,
    buckets: int,
    key: int | None = None,
) -> te.Tensor:
    """The hash of each combination. Without a key it starts from the first value."""

    def body(k: Primitives, starts: Buffer, indices: Buffer, *buffers: Buffer) -> None:
        def value(i: Expr) -> Expr:
            words = [x.astype("uint64") for x in _members(k, buffers[:-1], starts, indices, i)]
            seed = [] if key is None else [tirx.reinterpret("uint64", k.cell(key).get())]
            return in_buckets(
                k.cell(functools.reduce(Hasher(k).combine, [*seed, *words])).get(), buckets
            )

        _each(k, buffers[-1], value, HASH_COST)

    output = indices.shape[:1], "int64"
    return opaque("cross_hashes", [starts, indices, *values], [output], body)[0]


def first_equal_strings(spans: te.Tensor, data: te.Tensor) -> list[te.Tensor]:
    """The number of distinct strings, and for each the position of the first that equals it."""
    count = spans.shape[0]

    def body(k: Primitives, spans: Buffer, data: Buffer, size: Buffer, firsts: Buffer) -> None:
        hashes = k.scratch([count], "int64")

        def text(i: Expr) -> String:
            return String.at(k, data, spans[i])

        def confirm(i: Expr) -> Expr:
            """The first string that really equals this one, since others may share its hash."""
            first = k.cell(firsts[i])
            with k.if_(first.get() < i):
                advance(k, first, lambda j: negate(are_equal(k, text(j), text(i))))
            return first.get()

        _each(k, hashes, lambda i: in_buckets(Hasher(k).fingerprint(text(i)), 0), HASH_COST)
        k.first_occurrences(count, hashes.__getitem__, firsts)
        _each(k, firsts, confirm, HASH_COST)
        k.count(count, lambda i: equal(firsts[i], i), size)

    return opaque("first_equal_strings", [spans, data], [([1], "int64"), ([count], "int64")], body)
