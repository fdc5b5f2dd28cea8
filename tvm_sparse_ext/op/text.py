"""Operators on a vector of strings, given as in `strings`, that are each one kernel.

One whose result has a size that depends on data comes after another that counts.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..ir.scalars import Dim, Expr
from ..ir.values import shape_of, tensor_type
from ..kernels.text import automaton, editing, hashes, matching, numbers, patterns, unicode, wire
from ..kernels.text import strings as crosses
from .definition import kernel_operator
from .operands import tensor_shape

# What the importer builds their constant operands with.
Pattern, automaton_of, case_tables = patterns.Pattern, automaton.automaton_of, unicode.case_tables
ENCODINGS = tuple(unicode.ENCODINGS)

_STRINGS = "data: Tensor, spans: Tensor"
_WITH_ROOM = f"{_STRINGS}, starts: Tensor, size: Scalar"


def _count(data: Expr, spans: Expr) -> Dim:
    tensor_shape(data, "data", [1], ["uint8"])
    return tensor_shape(spans, "spans", [1], ["int64"])[0]


def _one_each(
    data: Expr, spans: Expr, *_others: Expr, dtype: str = "int64", **_options: Any
) -> Any:
    return tensor_type([_count(data, spans)], dtype)


def _rewritten(
    data: Expr, spans: Expr, _starts: Expr, size: Expr, *_others: Expr, **_options: Any
) -> list[Any]:
    return [tensor_type([size], "uint8"), _one_each(data, spans)]


def _vectors(*dtypes: str) -> Callable[..., list[Any]]:
    """The relation of vectors whose length is the fourth operand."""
    return lambda *operands, **_options: [tensor_type([operands[3]], dtype) for dtype in dtypes]


def _rows(dtype: str) -> Callable[..., Any]:
    return lambda data, spans, width, **_options: tensor_type([_count(data, spans), width], dtype)


def _encoded(codes: Expr, _splits: Expr, rows: Expr, **_options: Any) -> list[Any]:
    [count] = tensor_shape(codes, "the characters", [1], ["int32"])
    return [tensor_type([4 * count], "uint8"), tensor_type([rows], "int64")]


def _fields(
    data: Expr, spans: Expr, _starts: Expr, size: Expr, width: int, **_options: Any
) -> list[Any]:
    return [tensor_type([size], "uint8"), tensor_type([width, _count(data, spans)], "int64")]


def _field_counts(data: Expr, spans: Expr, fields: Sequence[Any], node: str = "") -> Any:
    return tensor_type([_count(data, spans), len(fields)], "int64")


def _members(values: Expr, _starts: Expr, indices: Expr) -> Any:
    return tensor_type([shape_of(indices)[0], len(values)], "int64")


lay_out = kernel_operator(editing.lay_out, _WITH_ROOM, _rewritten)
strip = kernel_operator(editing.strip, _STRINGS, _one_each)
count_characters = kernel_operator(editing.count_characters, _STRINGS, _one_each)
substring = kernel_operator(
    editing.substring, f"{_STRINGS}, first: Tensor, lengths: Tensor", _one_each
)
count_tokens = kernel_operator(editing.count_tokens, _STRINGS, _one_each)
split_tokens = kernel_operator(editing.split_tokens, _WITH_ROOM, _vectors("int64"))
ngram_spans = kernel_operator(
    editing.ngram_spans,
    "starts: Tensor, rows: Tensor, splits: Tensor, count: Scalar",
    _vectors("int64"),
)
leading_bytes = kernel_operator(editing.leading_bytes, f"{_STRINGS}, width: Scalar", _rows("uint8"))

count_decoded = kernel_operator(unicode.count_decoded, _STRINGS, _one_each)
decode = kernel_operator(unicode.decode, _WITH_ROOM, _vectors("int32", "int64"))
encode = kernel_operator(unicode.encode, "codes: Tensor, splits: Tensor, rows: Scalar", _encoded)
change_case = kernel_operator(unicode.change_case, f"{_WITH_ROOM}, *tables: Tensor", _rewritten)

scan_pattern = kernel_operator(
    matching.scan_pattern, f"{_WITH_ROOM}, *tables: Tensor", _vectors("int32")
)
replaced_lengths = kernel_operator(
    matching.replaced_lengths, f"{_STRINGS}, *scanned: Tensor", _one_each
)
replace_matches = kernel_operator(
    matching.replace_matches, f"{_WITH_ROOM}, *scanned: Tensor", _rewritten
)

to_number = kernel_operator(numbers.to_number, _STRINGS, _one_each)
split_csv = kernel_operator(numbers.split_csv, _WITH_ROOM, _fields)
count_fields = kernel_operator(wire.count_fields, _STRINGS, _field_counts)
read_field = kernel_operator(wire.read_field, f"{_STRINGS}, width: Scalar", _rows("int64"))

other_hash = kernel_operator(hashes.other_hash, _STRINGS, _one_each)
cross_members = kernel_operator(
    crosses.cross_members, "values: Tuple, starts: Tensor, indices: Tensor", _members
)
