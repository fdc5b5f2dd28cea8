"""Hashes of strings, and numbers as strings."""

from collections.abc import Sequence

from ... import op
from ...errors import UnsupportedOpError
from ...ir.scalars import is_integer
from ...op.operands import expect
from ..context import Context
from ..library.text import Strings, decimal
from ..registry import converter
from ..string_values import as_spans
from ..values import Value


@converter("StringToHashBucketFast", strings=True, keeps_shape=True)
def hash_bucket(c: Context, x: Value, *, num_buckets: int) -> Value:
    expect(x.dtype == "string" and num_buckets > 0, "it takes strings and at least one bucket")
    return c.apply(op.fingerprint, *as_spans(c, x), num_buckets)


@converter("StringToHashBucket", "StringToHashBucketStrong", strings=True, keeps_shape=True)
def other_hash_bucket(
    c: Context, x: Value, *, num_buckets: int, key: Sequence[int] | None = None
) -> Value:
    expect(
        num_buckets > 0 and (key is None or len(key) == 2), "it takes a bucket, and a key of two"
    )
    return Strings(c, x).each(op.text.other_hash, buckets=num_buckets, key=key)


@converter("AsString", strings=True, keeps_shape=True)
def as_string(c: Context, x: Value, *, width: int = -1, fill: str = "") -> Value:
    if width > 0 or fill or not (is_integer(x.dtype) or x.dtype == "string"):
        raise UnsupportedOpError("on other than integers, or with padding")
    return decimal(c, x)
