"""Turns strings into characters and numbers, and characters into strings."""

import functools
import itertools
import re
import sys
from collections.abc import Sequence

import numpy as np

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import as_expr, equal, static
from ...op.operands import expect
from ..context import Context
from ..library import lists
from ..library.arithmetic import Term, cast, compute, with_number
from ..library.ragged import Rows, Runs
from ..library.reductions import reduce
from ..library.shapes import bitcast, window
from ..library.text import Strings, as_bytes, byte_runs, equal_strings, string_lengths
from ..registry import converter
from ..string_values import from_spans, moved, together
from ..values import Value

_text_converter = functools.partial(converter, strings=True)


def _encoding(name: str) -> str:
    if (plain_name := re.sub(r"[-_ ]", "", name).upper()) not in op.text.ENCODINGS:
        raise UnsupportedOpError(f"with the encoding {name[:40]!r}")
    return plain_name


@_text_converter("UnicodeDecode", "UnicodeDecodeWithOffsets")
def decode(
    c: Context,
    x: Value,
    *,
    input_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
    Tsplits: str = "int64",
) -> list[Value]:
    options = {
        "encoding": _encoding(input_encoding),
        "errors": errors,
        "replacement": replacement_char,
        "replaces_controls": replace_control_characters,
    }
    strings = Strings(c, x)
    runs = Runs(c, strings.apply(op.text.count_decoded, node=c.node, **options))
    codes, offsets = strings.apply(op.text.decode, runs.splits, runs.total, **options)
    return [cast(c, runs.splits, DstT=Tsplits), codes, offsets]


@_text_converter("UnicodeEncode", ranks={0: 1, 1: 1})
def encode(
    c: Context,
    codes: Value,
    splits: Value,
    *,
    output_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
) -> Value:
    expect(0 <= replacement_char <= sys.maxunicode, "the replacement is not a character")
    rows = Rows(c, splits, codes.size)
    checked = c.apply(op.after, rows.splits, rows.ids)
    options = {
        "encoding": _encoding(output_encoding),
        "errors": errors,
        "replacement": replacement_char,
    }
    return from_spans(
        c, *c.apply(op.text.encode, codes, checked, rows.count, node=c.node, **options)
    )


@_text_converter("UnicodeTranscode", keeps_shape=True)
def transcode(
    c: Context,
    x: Value,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
) -> Value:
    splits, codes, _ = decode(
        c,
        x,
        input_encoding=input_encoding,
        errors=errors,
        replacement_char=replacement_char,
        replace_control_characters=replace_control_characters,
    )
    made = encode(c, codes, splits, output_encoding=output_encoding)
    return moved(c, made, lambda spans: c.reshape(spans, x.shape))


@_text_converter("StringToNumber", keeps_shape=True)
def to_number(c: Context, x: Value, *, out_type: str = "float32") -> Value:
    return Strings(c, x).each(op.text.to_number, dtype=out_type, node=c.node)


@_text_converter("DecodeRaw", "DecodePaddedRaw", sizes=[1])
def decode_raw(
    c: Context, x: Value, length: Value | None = None, *, out_type: str, little_endian: bool = True
) -> Value:
    strings, size = Strings(c, x), np.dtype(out_type).itemsize
    if length is None:
        longest = reduce(c, strings.lengths.value, "max", [0])
        c.require_all(strings.lengths.apply("Equal", longest).value, "the strings differ in length")
        width = c.size(with_number(c, "Maximum", longest, 0))
    else:
        width = c.size(length)
        c.require(as_expr(width) > 0, ["the length must be positive"])
    c.require(equal(width % size, 0), ["a length of ", width, f" is no multiple of {size}"])
    *_, count = c.new_shape([*x.shape, c.simplify(width // size)])
    rows = c.reshape(
        strings.apply(op.text.leading_bytes, c.name_size(count * size)), [*x.shape, count, size]
    )
    if not little_endian:
        lead = rows.rank - 1
        rows = window(c, rows, [0] * lead + [size - 1], rows.shape, [1] * lead + [-1])
    numbers = cast(c, rows, DstT="bool") if out_type == "bool" else bitcast(c, rows, out_type)
    return c.reshape(numbers, [*x.shape, count])


@_text_converter("DecodeCSV")
def decode_csv(
    c: Context,
    records: Value,
    *defaults: Value,
    field_delim: str = ",",
    use_quote_delim: bool = True,
    na_value: str = "",
    select_cols: Sequence[int] = (),
) -> list[Value]:
    columns, delimiter = list(select_cols) or list(range(len(defaults))), as_bytes(field_delim)
    expect(len(delimiter) == 1, "the delimiter must be one byte")
    expect(columns == sorted(set(columns)) and min(columns) >= 0, "the columns must rise")
    strings = Strings(c, records)
    slots, count = byte_runs(c, strings.lengths), strings.spans.shape[0]
    options = {
        "delimiter": delimiter[0],
        "quotes": use_quote_delim,
        "allows_more": bool(select_cols),
    }
    data, table = strings.apply(
        op.text.split_csv, slots.splits, slots.total, width=columns[-1] + 1, node=c.node, **options
    )
    c.tokens.append(c.tensor(table))

    def read(place: int, default: Value) -> Value:
        spans = c.reshape(window(c, table, [place, 0], [1, count]), records.shape)
        return _csv_column(c, from_spans(c, data, spans), default, as_bytes(na_value), place)

    return list(itertools.starmap(read, zip(columns, defaults, strict=True)))


def _csv_column(c: Context, fields: Value, default: Value, missing: bytes, place: int) -> Value:
    expect(static(default.size) in (0, 1), "a column has one default at most")
    is_given = Term(c, string_lengths(c, fields)) > 0
    if missing:
        is_given &= compute(
            c, "LogicalNot", equal_strings(c, fields, Value.of_array(np.array(missing, object)))
        )
    if not default.size:
        c.require_all(is_given.value, f"column {place} has no default, and is missing in a record")
        default = lists.zeros(c, [], default.dtype)
    default = moved(c, default, lambda own: c.reshape(own, []))
    if default.dtype == "string":
        data, (spans, default) = together(c, [fields, default])
        return from_spans(c, data, Term(c, spans).where(is_given, default).value)
    given = Strings(c, moved(c, fields, lambda spans: Term(c, spans).where(is_given, 0).value))
    numbers = given.each(
        op.text.to_number, dtype=default.dtype, allows_empty=True, node=f"{c.node}, column {place}"
    )
    c.tokens.append(c.tensor(numbers))  # TensorFlow refuses a bad column that nothing reads too
    return Term(c, numbers).where(is_given, default).value
