"""Regular expressions."""

import re
from collections.abc import Sequence
from typing import Any

from ... import op
from ...errors import UnsupportedOpError
from ..context import Context
from ..library.arithmetic import Term
from ..library.shapes import window
from ..library.text import Strings, as_bytes, byte_runs, constant_text
from ..registry import converter
from ..values import Value

_SMALL_GROWTH = 2  # for a result that cannot grow more, room is cheaper than a pass that measures


def _scanned(c: Context, strings: Strings, pattern: Any, groups: Sequence[int] = ()) -> list[Value]:
    """Where each string starts in the scan, the scan, and the table to follow it with."""
    *tables, forward = op.text.automaton_of(pattern, groups)
    runs, (_, sides, readers) = byte_runs(c, strings.lengths + 1), forward.shape
    scan = strings.apply(
        op.text.scan_pattern,
        runs.splits,
        runs.total,
        *map(Value.of_array, tables),
        side_count=sides,
    )
    return [runs.splits, scan, Value.of_array(forward.reshape(-1, readers))]


def _operand(x: Value, what: str) -> str:
    return constant_text(x, what).decode(errors="surrogateescape")


@converter("StaticRegexFullMatch", "RegexFullMatch", strings=True, keeps_shape=True)
def full_match(c: Context, x: Value, *given: Value, pattern: str = "") -> Value:
    strings = Strings(c, x)
    if given:
        pattern = _operand(given[0], "a pattern")
    starts, scan, forward = _scanned(c, strings, op.text.Pattern(pattern, is_whole=True))
    matches = Value.of_array(c.elements(forward)[:, 0] >= 0)
    rows = c.apply(op.pick, scan, window(c, starts, [0], strings.spans.shape), c.scalar(0, "int32"))
    return c.reshape(c.apply(op.pick, matches, rows, c.scalar(False, "bool")), x.shape)


@converter("StaticRegexReplace", "RegexReplace", strings=True, keeps_shape=True)
def replace(
    c: Context,
    x: Value,
    *given: Value,
    pattern: str = "",
    rewrite: str = "",
    replace_global: bool = True,
) -> Value:
    if given:
        pattern, rewrite = _operand(given[0], "a pattern"), _operand(given[1], "a rewrite")
    strings, parsed = Strings(c, x), op.text.Pattern(pattern)
    pieces = re.findall(rb"\\[0-9\\]|.", as_bytes(rewrite), re.DOTALL)
    if b"\\" in pieces:
        raise UnsupportedOpError("with a backslash in the rewrite before other than a digit")
    numbers = [int(piece[1:]) if piece[1:].isdigit() else None for piece in pieces]
    groups = sorted({0, *filter(None, numbers)})
    if groups[-1] > parsed.groups:  # RE2 then replaces nothing
        return x
    coded = [
        piece[0] if n is None else -1 - groups.index(n)
        for piece, n in zip(pieces, numbers, strict=True)
    ]
    scanned = _scanned(c, strings, parsed, groups[1:])
    options = {"rewrite": coded, "is_global": replace_global}
    literals = numbers.count(None)
    if (growth := max(len(numbers) - literals, 1) + literals) <= _SMALL_GROWTH:
        room = strings.lengths * growth + literals
    else:
        room = Term(c, strings.apply(op.text.replaced_lengths, *scanned, **options))
    return strings.rewritten(op.text.replace_matches, room, *scanned, **options)
