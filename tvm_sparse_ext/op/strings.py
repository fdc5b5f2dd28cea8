"""Operators on strings. Relax has no such dtype, so strings are a vector of uint8 `data` and an
int64 tensor of `spans` of it, each `start << 32 | length`. Other operators can move the spans."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from ..ir.scalars import Dim, Expr, dtype_of, is_integer, product, same_shape, symbol
from ..ir.values import fields, shape_of, tensor_type
from ..ir.workarounds import without_alignment
from ..kernels.text import strings as kernels
from ..kernels.text import vocabulary
from .checks import with_sizes
from .definition import Operator
from .kernel_calls import call_for_any_sizes, call_kernel, emit_kernel
from .operands import expect, tensor_shape

STRING_SPANS = Operator("string_spans", "data: Tensor, ends: Tensor")
JOIN_STRINGS = Operator("join_strings", "data: Tensor, spans: Tensor")
EQUAL_STRINGS = Operator(
    "equal_strings", "data: Tensor, spans: Tensor, other_data: Tensor, other_spans: Tensor"
)
FINGERPRINT = Operator("fingerprint", "data: Tensor, spans: Tensor")
AS_STRING = Operator("as_string", "numbers: Tensor")
FIND_KEYS = Operator("find_keys", "table: Tuple, wanted: Tuple")
CROSS_COUNTS = Operator("cross_counts", "rows: Tuple, batch: Scalar")
CROSS_HASHES = Operator("cross_hashes", "values: Tuple, starts: Tensor, indices: Tensor")

build_index = vocabulary.build_index


def strings_shape(data: Expr, spans: Expr) -> list[Dim]:
    tensor_shape(data, "data", [1], ["uint8"])
    return tensor_shape(spans, "spans", (), ["int64"])


@STRING_SPANS.builder
def string_spans(data: Expr, ends: Expr, *, node: str = "") -> relax.Call:
    """The spans of strings that lie one after another, from the offsets at which they end."""
    return STRING_SPANS(data, ends, node=node)


@FINGERPRINT.builder
def fingerprint(data: Expr, spans: Expr, buckets: int = 0) -> relax.Call:
    """FarmHash's Fingerprint64 of each string, modulo `buckets` unless that is zero."""
    return FINGERPRINT(data, spans, buckets=buckets)


@STRING_SPANS.relation
@FINGERPRINT.relation
def _integer_for_each(data: Expr, spans: Expr, **_attributes: Any) -> Any:
    return tensor_type(strings_shape(data, spans), "int64")


@functools.cache
def _key_function() -> Any:
    data = te.placeholder([symbol("size")], "uint8")
    spans = te.placeholder([symbol("count")], "int64")
    with tvm.target.Target("llvm") as host:
        keys = vocabulary.string_keys(data, spans)
        return tvm.tirx.build(without_alignment(te.create_prim_func([data, spans, keys])), host)


def constant_keys(data: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """The integers that `find_keys` knows these strings by. Both are vectors."""
    keys = tvm.runtime.empty(spans.shape, "int64")
    _key_function()(tvm.runtime.tensor(data), tvm.runtime.tensor(spans), keys)
    return keys.numpy()


@JOIN_STRINGS.builder
def join_strings(data: Expr, spans: Expr) -> relax.Call:
    """The strings one after another: the offsets at which they end, and their bytes."""
    return JOIN_STRINGS(data, spans)


@JOIN_STRINGS.relation
def _join_type(data: Expr, spans: Expr) -> list[Any]:
    return [_integer_for_each(data, spans), tensor_type([symbol("bytes")], "uint8")]


@JOIN_STRINGS.legalization
def _legalize_join(bb: relax.BlockBuilder, data: Expr, spans: Expr) -> Expr:
    total, ends = fields(bb, emit_kernel(bb, kernels.string_ends, spans))
    ends, [size] = with_sizes(bb, ends, total, "bytes")
    return relax.Tuple([ends, emit_kernel(bb, kernels.join_strings, data, spans, ends, size)])


@EQUAL_STRINGS.builder
def equal_strings(data: Expr, spans: Expr, other_data: Expr, other_spans: Expr) -> relax.Call:
    """Compares two tensors of strings that have one shape."""
    return EQUAL_STRINGS(data, spans, other_data, other_spans)


@EQUAL_STRINGS.relation
def _equal_type(data: Expr, spans: Expr, other_data: Expr, other_spans: Expr) -> Any:
    shape = strings_shape(data, spans)
    expect(same_shape(strings_shape(other_data, other_spans), shape), "the shapes must be equal")
    return tensor_type(shape, "bool")


@AS_STRING.builder
def as_string(numbers: Expr) -> relax.Call:
    """The data and the spans of integers in decimal."""
    return AS_STRING(numbers)


@AS_STRING.relation
def _as_string_type(numbers: Expr) -> list[Any]:
    shape = tensor_shape(numbers, "numbers")
    expect(is_integer(dtype_of(numbers)), "numbers must be integers")
    return [tensor_type([product(shape) * kernels.DIGITS], "uint8"), tensor_type(shape, "int64")]


@FIND_KEYS.builder
def find_keys(table: Sequence[Expr], wanted: Sequence[Expr]) -> relax.Call:
    """The place of each wanted key, or -1.

    For integers, `table` is the starts from `build_index` and the keys, and `wanted` one tensor.
    For strings the keys are from `constant_keys`, and both go on with data and spans.
    """
    return FIND_KEYS(table, wanted)


@FIND_KEYS.relation
def _find_type(table: Expr, wanted: Expr) -> Any:
    expect((len(table), len(wanted)) in ((2, 1), (4, 2)), "the keys must be integers or strings")
    return tensor_type(shape_of(wanted.fields[-1]), "int64")


@CROSS_COUNTS.builder
def cross_counts(rows: Sequence[Expr], batch: Dim) -> relax.Call:
    """From the sorted rows of each feature's entries: where each row starts in each feature, and
    how many combinations of one entry from each it has."""
    return CROSS_COUNTS(rows, batch)


@CROSS_COUNTS.relation
def _counts_type(rows: Expr, batch: Expr) -> list[Any]:
    for own in rows.fields:
        tensor_shape(own, "rows", [1], ["int64"])
    return [tensor_type([len(rows), batch + 1], "int64"), tensor_type([batch], "int64")]


@CROSS_HASHES.builder
def cross_hashes(
    values: Sequence[Expr], starts: Expr, indices: Expr, key: int | None, buckets: int
) -> relax.Call:
    """SparseCross's hash of the combinations at `indices`, which `cross_counts` has counted."""
    return CROSS_HASHES(values, starts, indices, key=key, buckets=buckets)


@CROSS_HASHES.relation
def _hashes_type(_values: Expr, _starts: Expr, indices: Expr, **_hashing: int) -> Any:
    return tensor_type(tensor_shape(indices, "indices", [2], ["int64"])[:1], "int64")


STRING_SPANS.is_kernel(kernels.string_spans)
AS_STRING.is_kernel(kernels.as_string)
CROSS_COUNTS.is_kernel(kernels.cross_counts)
CROSS_HASHES.is_kernel(kernels.cross_hashes)


@FINGERPRINT.legalization
def _legalize_fingerprint(bb: relax.BlockBuilder, data: Expr, spans: Expr, buckets: int) -> Expr:
    hashes = call_for_any_sizes(bb, kernels.fingerprint, [data], [spans])
    return call_kernel(bb, kernels.modulo, bb.emit(hashes), buckets) if buckets else hashes


@FIND_KEYS.legalization
def _legalize_find(bb: relax.BlockBuilder, table: Expr, wanted: Expr) -> Expr:
    def find_keys(*tensors: te.Tensor) -> te.Tensor:
        return vocabulary.find_keys(tensors[: len(table)], tensors[len(table) :])

    *data, keys = wanted.fields
    return call_for_any_sizes(bb, find_keys, [*table.fields, *data], [keys])


@EQUAL_STRINGS.legalization
def _legalize_equal(bb: relax.BlockBuilder, data: Expr, spans: Expr, *other: Expr) -> Expr:
    return call_for_any_sizes(bb, kernels.equal_strings, [data, other[0]], [spans, other[1]])
