"""What converters of strings are built from."""

from ..context import Context
from ..string_values import as_spans
from ..values import Value
from .arithmetic import with_number


def string_lengths(c: Context, x: Value) -> Value:
    """In bytes, as int64."""
    return with_number(c, "BitwiseAnd", as_spans(c, x)[1], 2**32 - 1)
