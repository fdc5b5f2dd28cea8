"""The loops that the primitives on a CPU are made of: on threads, in vectors, along entries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tvm
import tvm_ffi
from tvm import tirx

from ...ir.scalars import Dim, Expr, as_expr, simplify, static
from .builder import Cell
from .primitives import Item, Primitives

CHUNKS = 64
"""Parallel work is cut into this many pieces whatever the thread count, so results never vary."""

PARALLEL_WORK = 40_000
"""Below this many element copies, one thread finishes before a second would have started."""

_OVERLAP = 16


def is_small(work: Dim) -> Expr:
    """Whether work stays on one thread. `on_one_thread` finds each such test by its hint."""
    test = as_expr(work) < PARALLEL_WORK
    return test if static(test) is not None else tirx.likely(test)


def on_one_thread(body: tirx.Stmt) -> tirx.Stmt:
    """The statements of a kernel, as if all its work were small."""

    def test(call: Expr) -> Expr:
        return as_expr(True) if getattr(call.op, "name", "").endswith(".likely") else call

    def branch(both: tirx.IfThenElse) -> tirx.Stmt:
        return both.then_case if static(both.condition) == 1 else both

    def loop(own: tirx.For) -> tirx.Stmt:
        if own.kind != tirx.ForKind.PARALLEL:
            return own
        return tirx.For(own.loop_var, own.min, own.extent, tirx.ForKind.SERIAL, own.body)

    rewrites = [(tvm.ir.Call, test), (tirx.IfThenElse, branch), (tirx.For, loop)]
    return tvm_ffi.structural_map(body, rewrites)


class CpuLoops(Primitives):
    def split(self, count: Dim, work: Dim, body: Callable[[Dim, Dim, Dim], None]) -> None:
        """Runs `body(begin, end, chunk)` over [0, count): whole, or in CHUNKS parallel pieces."""

        def in_parallel() -> None:
            with self.loop(0, CHUNKS, tirx.ForKind.PARALLEL) as chunk:
                begin, end = (self.let(count * c // CHUNKS) for c in (chunk, chunk + 1))
                body(begin, end, chunk)

        self._by_size(work, lambda: body(0, count, 0), in_parallel)

    def _by_size(self, work: Dim, small: Callable[[], None], large: Callable[[], None]) -> None:
        known = static(simplify(work))
        if known is not None:
            if known < PARALLEL_WORK:
                small()
            else:
                large()
            return
        with self.if_(is_small(work)):
            small()
        with self.else_():
            large()

    def _first_entry(self, count: Dim, segment: Item, first: Dim) -> Expr:
        begin = self.cell(0)
        with self.if_(as_expr(first) > 0):
            begin.set(self.lower_bound(count, segment, first))
        return begin.get()

    @contextmanager
    def _while_entries(self, entry: Cell, count: Dim, belongs: Item) -> Iterator[Expr]:
        """Advances `entry` for as long as it belongs."""

        def continues() -> Expr:
            position, result = entry.get(), self.cell(False)
            with self.if_(position < count):
                result.set(belongs(position))
            return result.get()

        inside = self.cell(continues())
        with self.while_(inside.peek()):
            yield entry.get()
            entry.add(1)
            inside.set(continues())


def vector_pieces(columns: Dim) -> list[tuple[int, Dim]]:
    """Starts and sizes that cover a row. LLVM takes apart a vector that is not a power of two,
    so the last piece may overlap the one before."""
    total, start = static(columns), 0
    pieces: list[tuple[int, Dim]] = []
    if not total:
        return [(0, columns)]
    while start < total:
        rest = total - start
        size = 1 << (rest - 1).bit_length()
        if size > rest and size > min(total, _OVERLAP):
            size //= 2
        pieces.append((min(start, total - size), size))
        start += size
    return pieces
