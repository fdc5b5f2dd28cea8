"""Splits, joins and edits strings."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ... import op
from ...ir.scalars import minimum, product
from ...op.operands import expect
from ..context import Context
from ..library.arithmetic import Term, cast
from ..library.indexing import gather
from ..library.ragged import Rows, Runs, neighbours, splits_of_ids
from ..library.shapes import column, flatten, insert_axis, iota, pack, permute, rows_for, vector
from ..library.text import (
    Strings,
    as_bytes,
    constant_text,
    join_last_axes,
    join_runs,
    laid_out,
    string_lengths,
)
from ..readers.protobuf import in_case
from ..registry import converter
from ..string_values import as_spans, from_spans, moved, together
from ..values import Value

_WHITE_SPACE = b" \t\n\v\f\r"
_text_converter = functools.partial(converter, strings=True)


@_text_converter("StringLower", "StringUpper", keeps_shape=True)
def change_case(c: Context, x: Value, *, encoding: str = "") -> Value:
    expect(encoding in ("", "utf-8"), "the encoding must be utf-8, or empty for ASCII")
    strings, case = Strings(c, x), c.op.removeprefix("String").lower()
    if not encoding:
        return strings.rewritten(op.text.lay_out, strings.lengths, case=case)
    tables = c.shared(
        ("case", case), lambda: list(map(Value.of_array, op.text.case_tables(case, in_case)))
    )
    return strings.rewritten(op.text.change_case, strings.lengths * 3, *tables, case=case)


@_text_converter("StringStrip", keeps_shape=True)
def strip(c: Context, x: Value) -> Value:
    strings = Strings(c, x)
    return from_spans(c, strings.data, strings.each(op.text.strip))


@_text_converter("StringLength", keeps_shape=True)
def length(c: Context, x: Value, *, unit: str = "BYTE") -> Value:
    counts = (
        string_lengths(c, x) if unit == "BYTE" else Strings(c, x).each(op.text.count_characters)
    )
    return cast(c, counts, DstT="int32")


@_text_converter("Substr")
def substring(c: Context, x: Value, first: Value, lengths: Value, *, unit: str = "BYTE") -> Value:
    lengths = c.with_shape(lengths, first.shape, "the lengths")
    shape = c.common_shape(x.shape, first.shape)
    strings = Strings(c, moved(c, x, lambda spans: c.broadcast_to(spans, shape)))
    ranges = (flatten(c, c.broadcast_to(own, shape), len(shape)) for own in (first, lengths))
    spans = strings.each(op.text.substring, *ranges, in_bytes=unit == "BYTE", node=c.node)
    return from_spans(c, strings.data, spans)


def _split(c: Context, x: Value, separator: bytes, way: str, most: int = -1) -> list[Value]:
    expect(x.rank == 1, "the input must be a vector")
    strings, options = Strings(c, x), {"separator": list(separator), "way": way, "most": most}
    runs = Runs(c, strings.apply(op.text.count_tokens, **options))
    tokens = strings.apply(op.text.split_tokens, runs.splits, runs.total, **options)
    return [runs.indices(), from_spans(c, strings.data, tokens), vector([x.shape[0], runs.longest])]


@_text_converter("StringSplit", ranks={0: 1})
def split(c: Context, x: Value, delimiters: Value, *, skip_empty: bool = True) -> list[Value]:
    return _split(c, x, constant_text(delimiters, "delimiters"), "words" if skip_empty else "any")


@_text_converter("StringSplitV2", ranks={0: 1})
def split_v2(c: Context, x: Value, separator: Value, *, maxsplit: int = -1) -> list[Value]:
    whole = constant_text(separator, "a separator")
    return _split(c, x, whole or _WHITE_SPACE, "whole" if whole else "words", maxsplit)


@_text_converter("StringJoin")
def join(c: Context, *operands: Value, separator: str = "") -> Value:
    shape = next((x.shape for x in operands if x.rank), ())
    data, spans = together(c, operands)
    spans = [
        c.with_shape(x, shape, "each operand") if x.rank else c.broadcast_to(x, shape)
        for x in spans
    ]
    return join_last_axes(
        c, from_spans(c, data, pack(c, *spans, axis=-1)), len(shape), as_bytes(separator)
    )


@_text_converter("ReduceJoin")
def reduce_join(
    c: Context, x: Value, axes: Value, *, keep_dims: bool = False, separator: str = ""
) -> Value:
    """Joins strings along some axes. The axis that is listed first varies fastest."""
    listed = [c.axis(axis, x.rank) for axis in c.integers(axes, "axes")]
    kept = [axis for axis in range(x.rank) if axis not in listed]
    arranged = moved(c, x, lambda spans: permute(c, spans, [*kept, *listed[::-1]]))
    whole = join_last_axes(c, arranged, len(kept), as_bytes(separator))
    shape = [1 if axis in listed else size for axis, size in enumerate(x.shape)]
    return moved(c, whole, lambda spans: c.reshape(spans, shape)) if keep_dims else whole


@_text_converter("UnsortedSegmentJoin", sizes=[2])
def segment_join(
    c: Context, x: Value, ids: Value, segments: Value, *, separator: str = ""
) -> Value:
    data, spans = as_spans(c, x)
    spans, ids = rows_for(c, spans, cast(c, ids, DstT="int64"))
    count, *inner = c.new_shape([c.size(segments), *spans.shape[1:]])
    c.require_all(
        ((Term(c, ids) >= 0) & (Term(c, ids) < count)).value, "a segment id is out of range"
    )
    width, cells = c.name_size(product(inner)), c.name_size(count * product(inner))
    targets = flatten(c, (Term(c, insert_axis(c, ids, 1)) * width + iota(c, width)).value, 2)
    order = c.apply(op.sort_order, insert_axis(c, targets, 1))
    ordered = from_spans(c, data, gather(c, flatten(c, spans, spans.rank), order))
    first, end = neighbours(c, splits_of_ids(c, gather(c, targets, order), cells))
    # TensorFlow writes no separator before the first string that is not empty.
    totals = Runs(c, string_lengths(c, ordered)).splits
    rows = (insert_axis(c, own, 0) for own in (totals, gather(c, totals, first)))
    first = (Term(c, c.reshape(c.apply(op.search_sorted, *rows, True), end.shape)) - 1).value
    whole = join_runs(c, ordered, first, end, as_bytes(separator))
    return moved(c, whole, lambda own: c.reshape(c.relabel(own, [cells]), [count, *inner]))


def _padded_rows(
    c: Context, x: Value, rows: Rows, count: int, pads: Sequence[bytes]
) -> tuple[Value, Value]:
    """The tokens and the splits, with `count` of each pad at its end of each row."""
    if not count:
        return x, rows.splits
    data, (tokens, left, right) = together(
        c, [x, *(Value.of_array(np.array(pad, object)) for pad in pads)]
    )
    starts, lengths = rows.bounds()
    runs = Runs(c, (Term(c, lengths) + 2 * count).value)
    indices = runs.indices()
    row, place = column(c, indices, 0), Term(c, column(c, indices, 1)) - count
    own = Term(c, c.apply(op.pick, tokens, (place + gather(c, starts, row)).value, left))
    spans = own.where(place < gather(c, lengths, row), right).where(place >= 0, left)
    return from_spans(c, data, spans.value), runs.splits


@_text_converter("StringNGrams", ranks={0: 1, 1: 1})
def ngrams(
    c: Context,
    x: Value,
    splits: Value,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> list[Value]:
    expect(
        x.rank == 1 and min(ngram_widths, default=0) > 0, "it takes a vector, and positive widths"
    )
    pads = [width - 1 if pad_width < 0 else min(pad_width, width - 1) for width in ngram_widths]
    rows, gap = Rows(c, splits, x.shape[0]), as_bytes(separator)
    lengths = Term(c, rows.bounds()[1])
    each = (
        (lengths + (2 * pad - width + 1)).apply("Maximum", 0)
        for width, pad in zip(ngram_widths, pads, strict=True)
    )
    counts = functools.reduce(operator.add, each)
    if preserve_short_sequences:
        counts = counts.apply("Maximum", lengths.apply("Minimum", 1))
    runs = Runs(c, (counts * c.simplify(minimum(x.shape[0], 1))).value)  # no tokens give no pads
    tokens, token_splits = _padded_rows(
        c, x, rows, max(pads), [as_bytes(left_pad), as_bytes(right_pad)]
    )
    data, starts = laid_out(c, tokens, gap)
    options = {"widths": list(ngram_widths), "pads": pads, "gap": len(gap)}
    spans = c.apply(op.text.ngram_spans, starts, token_splits, runs.splits, runs.total, **options)
    return [
        from_spans(c, data, spans),
        cast(c, c.relabel(runs.splits, splits.shape), DstT=splits.dtype),
    ]
