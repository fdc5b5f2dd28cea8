"""The segmented reductions on a CPU."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    as_expr,
    clamp,
    const,
    dtype_of,
    equal,
    maximum,
    minimum,
    static,
)
from .cpu_loops import CpuLoops, vector_pieces
from .long_sums import Runs, ScatteredRuns, may_have_long_segment
from .primitives import Item, Job, JobKind, Reduction

_TILE_COLUMNS = 256  # accumulators that stay in registers or the nearest cache
_FRACTION_BITS = 16


class CpuSegments(CpuLoops):
    def reduce_segments(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        if static(reduction.width) != 1:
            return self._walk_segments(count, segment, segment_count, reduction)
        is_sparse = as_expr(segment_count) > 4 * count  # then most of the work is filling
        with self.if_(all_of(is_sparse, ~may_have_long_segment(self, count, segment))):
            self.reduce_unsorted(count, segment, segment_count, replace(reduction, adds=False))
        with self.else_():
            self._walk_segments(count, segment, segment_count, reduction)

    def _walk_segments(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        def reduce(first: Dim, end: Dim, _chunk: Dim) -> None:
            begin = self._first_entry(count, segment, first)
            self._reduce_range(self.let(count), segment, begin, first, end, reduction)

        self.split(segment_count, _work(count, segment_count, reduction.width), reduce)

    def reduce_unsorted(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        # Adding in place on one thread is cheaper than sorting.
        width = reduction.width
        sums = self.workspace([segment_count, width], dtype_of(reduction.initial))
        tallies = [self.workspace([segment_count], dtype) for dtype in reduction.tallies]
        may_drift = reduction.adds and dtype_of(reduction.initial) == "float32"
        runs = ScatteredRuns(self, sums, count) if may_drift else None
        # Not in overlapping pieces, which would add twice.
        whole = (static(width) or _TILE_COLUMNS) < _TILE_COLUMNS and len(vector_pieces(width)) == 1
        each_column = self.lanes if whole else functools.partial(self.loop, 0)

        def clear(row: Expr) -> None:
            for tally in tallies:
                self.store(tally, row, 0)
            with each_column(width) as c:
                self.store(sums, [row, c], reduction.initial)

        def finish(row: Expr) -> None:
            store = reduction.finish(row, *(self.let(tally[row]) for tally in tallies))
            with each_column(width) as c:
                store(sums[row, c], c)

        self.map([segment_count], clear, cost=width)
        with self.loop(0, count) as entry:
            row = self.let(segment(entry))
            with self.if_(row >= 0):
                update, addends = reduction.step(entry)
                for tally, addend in zip(tallies, addends, strict=True):
                    self.store(tally, row, tally[row] + addend)
                with each_column(width) as c:
                    self.store(sums, [row, c], update(sums[row, c], c))
                if runs:
                    runs.note_entry(row)
        if runs:
            runs.finish()
        self.map([segment_count], finish, cost=width)

    def reduce_jobs(self, table: Buffer, kinds: Sequence[JobKind]) -> None:
        def work(kind: JobKind, job: Expr) -> Expr:
            return self.let(
                _work(table[job, Job.ENTRIES] * kind.latency, table[job, Job.SEGMENTS], kind.width)
            )

        running = self.cell(0)
        for kind in kinds:
            with self.loop(kind.jobs.start, kind.jobs.stop) as job:
                self.store(table, [job, Job.START], running.get())
                running.add(work(kind, job))
        total = running.get()

        def reduce_share(bounds: Sequence[Expr] | None) -> None:
            for kind in kinds:
                with self.loop(kind.jobs.start, kind.jobs.stop) as job:
                    segments = self.let(table[job, Job.SEGMENTS])
                    first, end = const(0), segments
                    if bounds:
                        start, size = self.let(table[job, Job.START]), work(kind, job)
                        first, end = (self.let(_scaled(b - start, size, segments)) for b in bounds)
                    with self.if_(first < end):
                        self._reduce_job(table, kind, job, first, end)

        def in_parallel() -> None:
            # One share a thread, since each share costs searches. Whole jobs mostly stay on one
            # thread, and so their tables in one cache.
            shares = self.let(tirx.call_packed("runtime.NumThreads").astype("int64"))
            with self.loop(0, shares, tirx.ForKind.PARALLEL) as share:
                reduce_share(
                    [self.let(tirx.truncdiv(total * s, shares)) for s in (share, share + 1)]
                )

        self._by_size(total, lambda: reduce_share(None), in_parallel)

    def _reduce_job(self, table: Buffer, kind: JobKind, job: Expr, first: Expr, end: Expr) -> None:
        segment, reduction = kind.describe(table, job)
        count = self.let(table[job, Job.ENTRIES])
        stop = self.cell(count)
        with self.if_(end < table[job, Job.SEGMENTS]):
            stop.set(self.lower_bound(count, segment, end))
        begin, last = self._first_entry(count, segment, first), stop.get()
        # The ranges of all shares tile the entries even if those are not sorted.
        with self.if_(self._reduce_range(last, segment, begin, first, end, reduction) < last):
            self.store(table, [job, Job.IRREGULAR], 1)

    def _reduce_range(
        self, count: Expr, segment: Item, begin: Expr, first: Dim, end: Dim, reduction: Reduction
    ) -> Expr:
        """Reduces the segments [first, end) from entry `begin` on. Returns the entry reached."""
        entry, dtype = self.cell(begin), dtype_of(reduction.initial)
        with self._column_tiles(reduction.width) as (first_column, columns):
            pieces = [
                (first_column + start, size, self.local([static(size) or _TILE_COLUMNS], dtype))
                for start, size in vector_pieces(columns)
            ]
            tallies = [self.cell(const(0, dtype)) for dtype in reduction.tallies]
            added = [(sums, size) for _, size, sums in pieces] if reduction.adds else []
            runs = Runs(self, [*added, *((tally.buffer, 1) for tally in tallies)])
            entry.set(begin)
            with self.loop(first, end) as current:
                for _, size, sums in pieces:
                    with self.lanes(size) as c:
                        self.store(sums, c, reduction.initial)
                for tally in tallies:
                    tally.set(0)
                with (
                    runs.until(entry, count) as stop,
                    self._while_entries(
                        entry, stop, lambda i: equal(segment(i), current)
                    ) as position,
                ):
                    update, addends = reduction.step(position)
                    for tally, addend in zip(tallies, addends, strict=True):
                        tally.add(addend)
                    for start, size, sums in pieces:
                        with self.lanes(size) as c:
                            self.store(sums, c, update(sums[c], start + c))
                store = reduction.finish(current, *(tally.get() for tally in tallies))
                for start, size, sums in pieces:
                    with self.lanes(size) as c:
                        store(sums[c], start + c)
        return entry.get()

    @contextmanager
    def _column_tiles(self, width: Dim) -> Iterator[tuple[Dim, Dim]]:
        if 0 < (static(width) or 0) <= _TILE_COLUMNS:
            yield 0, width
            return
        with self.loop(0, (width + _TILE_COLUMNS - 1) // _TILE_COLUMNS) as tile:
            start = tile * _TILE_COLUMNS
            yield start, self.let(minimum(width - start, _TILE_COLUMNS))


def _work(entries: Dim, segments: Dim, width: Dim) -> Dim:
    return (entries + 2 * segments) * (width // 4 + 4)


def _scaled(part: Expr, whole: Expr, size: Expr) -> Expr:
    """About `size * part / whole`. It never falls as `part` grows, and is exact at both ends."""
    fraction = tirx.truncdiv(clamp(part, 0, whole) << _FRACTION_BITS, maximum(whole, 1))
    return (size * fraction) >> _FRACTION_BITS
