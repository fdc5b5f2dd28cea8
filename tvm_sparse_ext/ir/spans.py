"""How a model holds a string."""

from typing import Any

MOST_BYTES = 2**31 - 1
_LENGTH_BITS = 32


def span(start: Any, length: Any) -> Any:
    """The int64 that stands for a string's place in a vector of bytes. For arrays and TIR."""
    return start << _LENGTH_BITS | length


def span_parts(value: Any) -> tuple[Any, Any]:
    """The start and the length of a span."""
    start = value >> _LENGTH_BITS
    return start, value ^ start << _LENGTH_BITS
