"""Keeps long float32 sums from drifting, while short ones stay in float32.

A running float32 sum loses more of each term as it grows: 5M times 0.1 gives 478,275. So terms are
added in float32 for one run at most, and the sums of the runs in float64. A sum of a single run is
the plain running sum, which is what TensorFlow's segment operators give.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...ir.scalars import Buffer, Dim, Expr, all_of, any_of, const, equal, minimum, select
from ...ir.workarounds import rarely
from .builder import Builder, Cell
from .primitives import Item, Primitives

RUN = 256
"""The most terms that are added in float32. `ScatteredRuns` counts to it in a byte."""

LANES = 16
"""The partial results that a reduction along a row keeps side by side on a CPU."""


def may_have_long_segment(k: Builder, count: Dim, segment: Item) -> Expr:
    """Whether some segment of sorted entries may be longer than a run. Such a one would hold two
    neighbours among the entries that are half a run apart, so only those are read."""
    found, step = k.cell(False), RUN // 2
    with k.loop(1, (count + step - 1) // step) as i:
        found.set(any_of(found.get(), equal(segment(i * step), segment((i - 1) * step))))
    return found.get()


class Runs:
    """Sums the consecutive entries of one segment after another, in local arrays."""

    def __init__(self, k: Builder, sums: Sequence[tuple[Buffer, Dim]]) -> None:
        """`sums` has each array with the length in use. Those of other types are left alone."""
        self._k = k
        self._arrays = [
            (array, k.local([int(array.shape[0])], "float64"), length)
            for array, length in sums
            if str(array.dtype) == "float32"
        ]

    @contextmanager
    def until(self, entry: Cell, end: Expr) -> Iterator[Expr]:
        """Repeats a body that adds entries and advances `entry`, up to the position that it is
        given or to the end of its segment. The arrays then hold the sums of the whole segment."""
        k = self._k
        if not self._arrays:
            yield end
            return
        begin, more = entry.get(), k.cell(True)
        with k.while_(more.peek()):
            stop = k.let(minimum(entry.get() + RUN, end))
            yield stop
            more.set(const(False, "bool"))
            with k.if_(rarely(entry.get() - begin >= RUN)):
                more.set(all_of(equal(entry.get(), stop), stop < end))
                self._carry(stop - begin > RUN, more.get())

    def _carry(self, has_earlier: Expr, has_more: Expr) -> None:
        k = self._k
        for run, total, length in self._arrays:
            with k.if_(~has_earlier), k.lanes(length) as c:
                k.store(total, c, 0)
            with k.lanes(length) as c:
                k.store(total, c, total[c] + run[c].astype("float64"))
            with k.lanes(length) as c:
                k.store(run, c, select(has_more, const(0, "float32"), total[c].astype("float32")))


class ScatteredRuns:
    """Sums entries that come in any order into the rows of a float32 matrix, on one CPU thread.

    A row that completes a run is set aside and starts again from zero. The matrix may be huge and
    few of its rows can be long, so only those ever exist in float64.
    """

    def __init__(self, k: Primitives, sums: Buffer, entries: Dim) -> None:
        self._k, self._sums, (rows, self._width) = k, sums, sums.shape
        self._lengths = k.workspace([rows], "uint8")
        self._owners = k.workspace([entries // RUN], "int64")
        self._runs = k.workspace([entries // RUN, self._width], "float64")
        self._count = k.cell(0)
        k.map([rows], lambda row: k.store(self._lengths, row, 0))

    def note_entry(self, row: Expr) -> None:
        """Counts an addition to a row, and must follow each one."""
        k = self._k
        length = k.let((self._lengths[row].astype("int32") + 1) & (RUN - 1))
        k.store(self._lengths, row, length.astype("uint8"))
        with k.if_(equal(length, 0)):
            run = self._count.get()
            k.store(self._owners, run, row)
            with k.loop(0, self._width) as c:
                k.store(self._runs, [run, c], self._sums[row, c].astype("float64"))
                k.store(self._sums, [row, c], 0)
            self._count.add(1)

    def finish(self) -> None:
        """Adds the runs that were set aside to their rows."""
        k, sums, runs, count = self._k, self._sums, self._runs, self._count.get()
        with k.if_(count > 0):
            last_runs = k.workspace([sums.shape[0]], "int64")
            with k.loop(0, count) as run:
                k.store(last_runs, self._owners[run], run)
            with k.loop(0, count) as run:
                row = k.let(self._owners[run])
                last = k.let(last_runs[row])
                with k.if_(run < last), k.loop(0, self._width) as c:
                    k.store(runs, [last, c], runs[last, c] + runs[run, c])
                with k.if_(equal(run, last)), k.loop(0, self._width) as c:
                    total = runs[run, c] + sums[row, c].astype("float64")
                    k.store(sums, [row, c], total.astype("float32"))
