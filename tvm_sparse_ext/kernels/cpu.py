"""The primitives on a CPU: chunks of work on threads, with inner loops that LLVM vectorises."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tvm import tirx

from ..tir_utils import (
    Buffer,
    Dim,
    Expr,
    all_of,
    as_expr,
    bit_length,
    clamp,
    const,
    dtype_of,
    equal,
    maximum,
    minimum,
    negate,
    product,
    select,
    simplify,
    static,
    unravel,
    wrapping,
)
from .builder import Cell
from .primitives import Item, Job, JobKind, Primitives, Reduction

CHUNKS = 64
"""Parallel work is cut into this many pieces whatever the thread count, so results never vary."""

PARALLEL_WORK = 40_000
"""Below this many element copies, one thread finishes before a second would have started."""

_TILE_COLUMNS = 256  # accumulators that stay in registers or the nearest cache
_OVERLAP = 16
_LONG_ROW = 64
_STRETCH = 2048
_FRACTION_BITS = 16
FIBONACCI = 0x9E3779B97F4A7C15 - 2**64


class Cpu(Primitives):
    sort_digit_bits = 8
    sort_run = 8192

    def read(self, buffer: Buffer, *index: Dim) -> Expr:
        return self.let(tirx.BufferLoad(buffer, [as_expr(i) for i in index]))

    def fetch(self, buffer: Buffer) -> Buffer:
        return buffer

    def publish(self, buffer: Buffer, fill: Callable[[Buffer], None]) -> None:
        fill(buffer)

    def write(self, buffer: Buffer, index: Dim | Sequence[Dim], value: Dim) -> None:
        self.store(buffer, index, value)

    def scratch(self, shape: Sequence[Dim], dtype: str) -> Buffer:
        return self.workspace(shape, dtype)

    def wrapped(self, value: Expr) -> Expr:
        return super().wrapped(wrapping(value))

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        arguments = [const(n, "int32") for n in (0, 3, 1)]  # to read, into every cache, data
        self.run(
            tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(buffer[index]), *arguments)
        )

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
            (small if known < PARALLEL_WORK else large)()
            return
        with self.if_(work < PARALLEL_WORK):
            small()
        with self.else_():
            large()

    def map(self, shape: Sequence[Dim], body: Callable[..., None], cost: Dim = 1) -> None:
        axes = [axis for axis, size in enumerate(shape) if static(size) != 1]
        # Long rows hide the divisions that it takes to share out all the outer axes at once.
        long_rows = len(axes) > 2 and (static(shape[axes[-1]]) or _LONG_ROW) >= _LONG_ROW
        shared = axes[:-1] if long_rows else axes[:1]
        shared_shape = [shape[axis] for axis in shared]

        def run(begin: Dim, end: Dim, _chunk: Dim) -> None:
            with ExitStack() as loops:
                outer = unravel(loops.enter_context(self.loop(begin, end)), shared_shape)
                index = {axis: self.let(i) for axis, i in zip(shared, outer, strict=True)}
                for axis in axes[len(shared) :]:
                    index[axis] = loops.enter_context(self.loop(0, shape[axis]))
                body(*(index.get(axis, const(0)) for axis in range(len(shape))))

        work = product(shape) * cost if axes else 0
        # An empty tensor may still declare a huge leading size.
        with self.if_(all_of(*(as_expr(size) > 0 for size in shape))):
            self.split(product(shared_shape), work, run)

    def find(self, count: Dim, *predicates: Item) -> list[Expr]:
        hits = self.local([CHUNKS, len(predicates)], "bool")

        def note_hits(begin: Dim, end: Dim, chunk: Dim) -> None:
            # No early exit, so that the common case of no hit runs at vector speed.
            seen = [self.cell(const(0, "int32")) for _ in predicates]

            def test(position: Expr) -> None:
                for cell, predicate in zip(seen, predicates, strict=True):
                    cell.set(cell.peek() | self.let(predicate(position)).astype("int32"))

            # Apart, so that a predicate on `max(i - 1, 0)` reads consecutively in the loop.
            with self.if_(all_of(equal(begin, 0), end > 0)):
                test(const(0))
            with self.loop(maximum(begin, 1), end) as i:
                test(i)
            for which, cell in enumerate(seen):
                self.store(hits, [chunk, which], cell.get() > 0)

        self.split(count, count, note_hits)
        chunks = self._chunks_used(count)
        firsts = []
        for which, predicate in enumerate(predicates):
            first = self.cell(count)
            with self.loop(0, chunks) as chunk, self.if_(hits[chunk, which]):
                position = self.cell(tirx.truncdiv(count * chunk, chunks))
                with self.while_(position.peek() < first.peek()):
                    here = position.get()
                    first.set(select(predicate(here), here, first.get()))
                    position.add(1)
            firsts.append(first.get())
        return firsts

    def _chunks_used(self, work: Dim) -> Expr:
        return self.let(select(as_expr(work) < PARALLEL_WORK, 1, CHUNKS))

    def _chunk_totals(self, value: Item, totals: Buffer) -> Callable[[Dim, Dim, Dim], None]:
        def add_up(begin: Dim, end: Dim, chunk: Dim) -> None:
            subtotal = self.cell(0)
            with self.loop(begin, end) as i:
                subtotal.add(value(i))
            self.store(totals, chunk, subtotal.get())

        return add_up

    def _running_totals(self, count: Dim, totals: Buffer) -> Expr:
        """Replaces each element by the sum of those before it, and returns the sum of all."""
        running = self.cell(0)
        with self.loop(0, count) as i:
            element = self.let(totals[i])
            self.store(totals, i, running.get())
            running.add(element)
        return running.get()

    def highest_bit(self, count: Dim, key: Item) -> Expr:
        bits = self.cell(0)
        with self.loop(0, count) as i:
            bits.set(bits.get() | key(i))
        return bit_length(bits.get())

    def total(self, count: Dim, value: Item, emit: Callable[[Expr], None]) -> None:
        totals = self.local([CHUNKS], "int64")
        self.split(count, count, self._chunk_totals(value, totals))
        emit(self._running_totals(self._chunks_used(count), totals))

    def scan(self, count: Dim, value: Item, emit: Callable[[Expr, Expr], None]) -> None:
        totals = self.local([CHUNKS], "int64")

        def add_up_chunks() -> None:
            self.split(count, PARALLEL_WORK, self._chunk_totals(value, totals))
            self._running_totals(CHUNKS, totals)

        def emit_chunk(begin: Dim, end: Dim, chunk: Dim) -> None:
            running = self.cell(totals[chunk])
            with self.loop(begin, end) as i:
                element = self.let(value(i))
                emit(i, running.get())
                running.add(element)

        self._by_size(count, lambda: self.store(totals, 0, 0), add_up_chunks)
        self.split(count, count, emit_chunk)

    def scatter(self, count: Dim, target: Item, value: Item, output: Buffer) -> None:
        with self.loop(0, count) as i:
            self.store(output, target(i), value(i))

    def spread(self, count: Dim, target: Item, value: Item, default: Item, output: Buffer) -> None:
        def fill(first: Dim, end: Dim, _chunk: Dim) -> None:
            entry = self.cell(self._first_entry(count, target, first))
            # A stretch at a time, so that the entries land in the nearest cache.
            with self.loop(0, (end - first + _STRETCH - 1) // _STRETCH) as stretch:
                start = self.let(first + stretch * _STRETCH)
                stop = self.let(minimum(start + _STRETCH, end))
                with self.loop(start, stop) as place:
                    self.store(output, place, default(place))
                with self._while_entries(entry, count, lambda i: target(i) < stop) as i:
                    self.store(output, target(i), value(i))

        self.split(output.shape[0], output.shape[0] // 4 + count, fill)

    def segment_starts(self, count: Dim, key: Item, key_count: Dim, starts: Buffer) -> None:
        def fill(first_key: Dim, end_key: Dim, _chunk: Dim) -> None:
            begin, end = (self.lower_bound(count, key, bound) for bound in (first_key, end_key))
            with self.loop(first_key, end_key) as k:
                self.store(starts, k + 1, 0)
            # Overwriting is cheaper than a mispredicted branch at the end of each segment.
            with self.loop(begin, end) as i:
                self.store(starts, key(i) + 1, i + 1)
            latest = self.cell(begin)
            with self.loop(first_key, end_key) as k:
                latest.set(maximum(latest.get(), starts[k + 1]))
                self.store(starts, k + 1, latest.get())

        self.store(starts, 0, 0)
        self.split(key_count, count + key_count, fill)

    def sort(self, count: Dim, key: Item, key_count: Dim, starts: Buffer, ranks: Buffer) -> None:
        self.map([key_count + 1], lambda k: self.store(starts, k, 0))
        with self.loop(0, count) as i:
            k = self.let(key(i))
            earlier = self.let(starts[k])
            self.store(ranks, i, earlier)
            self.store(starts, k, earlier + 1)
        self._running_totals(key_count + 1, starts)
        self.map([count], lambda i: self.store(ranks, i, ranks[i] + starts[key(i)]), cost=2)

    def first_occurrences(self, count: Dim, key: Item, firsts: Buffer) -> None:
        shift = self.let(63 - bit_length(count))  # under half full
        size = self.let(const(1) << (64 - shift))
        slots = self.workspace([size], "int64")
        self.map([size], lambda slot: self.store(slots, slot, -1))
        with self.loop(0, count) as i:
            wanted = self.let(key(i))
            mixed = self.wrapped(
                wanted.astype("uint64") * tirx.reinterpret("uint64", const(FIBONACCI))
            )
            slot = self.cell((mixed >> shift.astype("uint64")).astype("int64"))
            searching = self.cell(True)
            with self.while_(searching.peek()):
                here = slot.get()
                held = self.let(slots[here])
                first = self.let(select(held < 0, i, held))
                self.store(slots, here, first)
                self.store(firsts, i, first)
                searching.set(negate(equal(key(first), wanted)))
                slot.set((here + 1) & (size - 1))

    def reduce_segments(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        if static(reduction.width) != 1:
            return self._walk_segments(count, segment, segment_count, reduction)
        with self.if_(as_expr(segment_count) > 4 * count):  # then most of the work is filling
            self.reduce_unsorted(count, segment, segment_count, reduction)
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
        each_column = (
            self.lanes
            if (static(width) or _TILE_COLUMNS) < _TILE_COLUMNS
            else functools.partial(self.loop, 0)
        )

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

    def _first_entry(self, count: Dim, segment: Item, first: Dim) -> Expr:
        begin = self.cell(0)
        with self.if_(as_expr(first) > 0):
            begin.set(self.lower_bound(count, segment, first))
        return begin.get()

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
            entry.set(begin)
            with self.loop(first, end) as current:
                for _, size, sums in pieces:
                    with self.lanes(size) as c:
                        self.store(sums, c, reduction.initial)
                tallies = [self.cell(const(0, dtype)) for dtype in reduction.tallies]
                with self._while_entries(
                    entry, count, lambda i: equal(segment(i), current)
                ) as position:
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

    @contextmanager
    def _column_tiles(self, width: Dim) -> Iterator[tuple[Dim, Dim]]:
        if 0 < (static(width) or 0) <= _TILE_COLUMNS:
            yield 0, width
            return
        with self.loop(0, (width + _TILE_COLUMNS - 1) // _TILE_COLUMNS) as tile:
            start = tile * _TILE_COLUMNS
            yield start, self.let(minimum(width - start, _TILE_COLUMNS))

    @contextmanager
    def lanes(self, count: Dim) -> Iterator[Expr]:
        """A loop that becomes vector instructions when its length is static."""
        kind = tirx.ForKind.VECTORIZED if (static(count) or 0) > 1 else tirx.ForKind.SERIAL
        with self.loop(0, count, kind) as column:
            yield column


def vector_pieces(columns: Dim) -> list[tuple[int, Dim]]:
    """Starts and sizes that cover a row. LLVM takes apart a vector that is not a power of two,
    so the last piece may overlap the one before."""
    total, start, pieces = static(columns), 0, []
    if not total:
        return [(0, columns)]
    while start < total:
        rest = total - start
        size = 1 << (rest - 1).bit_length()
        if size > rest and size > min(total, _OVERLAP):
            size //= 2
        pieces.append((min(start, total - size), size))
        start += size
    return list(pieces)


def _work(entries: Dim, segments: Dim, width: Dim) -> Dim:
    return (entries + 2 * segments) * (width // 4 + 4)


def _scaled(part: Expr, whole: Expr, size: Expr) -> Expr:
    """The same fraction of `size`. It never decreases with `part`, and is exact at both ends."""
    fraction = tirx.truncdiv(clamp(part, 0, whole) << _FRACTION_BITS, maximum(whole, 1))
    return (size * fraction) >> _FRACTION_BITS
