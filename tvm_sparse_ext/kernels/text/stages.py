"""The two shapes that most kernels on a vector of strings have."""

from collections.abc import Callable, Sequence

from tvm import te

from ...ir.scalars import Buffer, Dim, Expr, all_of, any_of, as_expr, equal, maximum, minimum
from ...ir.workarounds import divisor
from ..language.builder import Builder, Cell
from ..language.primitives import Primitives
from ..language.stage import Output, opaque
from .spans import String, span

_LONGEST_GUESS = 512


def string_cost(data: Buffer, spans: Buffer, per_byte: int) -> Expr:
    """The work for one string, in element copies, roughly."""
    return 8 + per_byte * minimum(data.shape[0] // divisor(spans.shape[0]), _LONGEST_GUESS)


def for_each_string(
    name: str,
    operands: Sequence[te.Tensor],
    outputs: Sequence[Output],
    visit: Callable[..., Expr | None],
    per_byte: int = 2,
    fault: str = "",
    node: str = "",
) -> list[te.Tensor]:
    """A stage that calls `visit(k, number, string, *other operands, *outputs)` for each string of
    its first two operands. With a `fault`, that gives whether the string is valid."""

    def body(k: Primitives, data: Buffer, spans: Buffer, *rest: Buffer) -> None:
        count = spans.shape[0]
        valid = k.scratch([count], "int8") if fault else None

        def one(i: Expr) -> None:
            k.hides_values = True
            result = visit(k, i, String.at(k, data, spans[i]), *rest)
            if valid is not None:
                k.store(valid, i, as_expr(result).astype("int8"))
            k.hides_values = False

        k.map([count], one, string_cost(data, spans, per_byte))
        if valid is not None:
            [bad] = k.find(count, lambda i: equal(valid[i], 0))
            k.require(bad >= count, "string ", bad, f" {fault}")

    return opaque(name, operands, outputs, body, node)


class Sink:
    """Appends bytes to a vector that has room for them. Without one it only counts."""

    def __init__(self, k: Builder, out: Buffer | None = None, start: Dim = 0) -> None:
        self.k, self._out, self.start, self.end = k, out, k.let(start), k.cell(start)

    def put(self, *values: Dim) -> None:
        end = self.end.get()
        if self._out is not None:
            for offset, value in enumerate(values):
                self.k.store(self._out, end + offset, as_expr(value).astype("uint8"))
        self.end.set(end + len(values))

    def copy(
        self, text: String, begin: Dim, end: Dim, change: Callable[[Expr], Expr] = as_expr
    ) -> None:
        k, first = self.k, self.end.get()
        source, count = k.let(text.start + begin), k.let(end - begin)
        if self._out is not None:
            with k.loop(0, count) as i:
                k.store(self._out, first + i, change(text.data[source + i]))
        self.end.set(first + count)

    def span(self) -> Expr:
        """The span of all that has been appended."""
        return span(self.start, self.end.get() - self.start)


def rewriting_strings(
    name: str,
    data: te.Tensor,
    spans: te.Tensor,
    starts: te.Tensor,
    size: Dim,
    rewrite: Callable[..., None],
    *others: te.Tensor,
    per_byte: int = 2,
) -> list[te.Tensor]:
    """A stage that calls `rewrite(sink, number, string, *others)`, and gives the `size` bytes and
    the spans of the new strings. Each has the room from its start up to the next."""

    def visit(k: Primitives, i: Expr, text: String, starts: Buffer, *rest: Buffer) -> None:
        *others, out, made = rest
        sink = Sink(k, out, starts[i])
        rewrite(sink, i, text, *others)
        k.store(made, i, sink.span())

    outputs = [([size], "uint8"), (spans.shape, "int64")]
    return for_each_string(name, [data, spans, starts, *others], outputs, visit, per_byte)


def advance(k: Builder, position: Cell, goes_on: Callable[[Expr], Expr], step: int = 1) -> None:
    """Moves a position for as long as `goes_on` holds there."""
    moving = k.cell(goes_on(position.get()))
    with k.while_(moving.peek()):
        position.add(step)
        moving.set(goes_on(position.get()))


def is_between(value: Expr, low: str | int, high: str | int) -> Expr:
    first, last = (ord(end) if isinstance(end, str) else end for end in (low, high))
    return all_of(value >= first, value <= last)


def is_space(byte: Expr) -> Expr:
    return any_of(is_between(byte, "\t", "\r"), equal(byte, ord(" ")))


def stripped(k: Builder, text: String) -> String:
    """The string without the ASCII white space at its ends."""
    begin, end = k.cell(0), k.cell(text.length)
    advance(k, begin, lambda i: is_space(k.let(text.peek(i))))
    first = begin.get()
    advance(k, end, lambda i: all_of(i > first, is_space(k.let(text.peek(maximum(i - 1, 0))))), -1)
    return String(text.data, k.let(text.start + first), k.let(end.get() - first))
