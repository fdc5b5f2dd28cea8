"""The primitives on a CPU: chunks of work on threads, with inner loops that LLVM vectorises."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tvm import tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    as_expr,
    bit_length,
    const,
    equal,
    maximum,
    minimum,
    negate,
    product,
    select,
    static,
    unravel,
)
from ...ir.workarounds import wrapping
from .cpu_loops import CHUNKS, PARALLEL_WORK, is_small
from .cpu_segments import CpuSegments
from .primitives import Item

_LONG_ROW = 64
_STRETCH = 2048
_CACHED_BITS = 13
_PROBES = 3  # for each key, on average


class Cpu(CpuSegments):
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
        return self.let(select(is_small(work), 1, CHUNKS))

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
        """Finds first occurrences with up to three hash tables in turn. The first is small, for few
        distinct keys. The second has room for all, and like the first hashes by one product, which
        spreads a range of ids without a collision. That piles up some strides, so the last mixes
        well."""
        most_bits = self.let(bit_length(count) + 1)  # under half full
        slots, position = self.workspace([const(1) << most_bits], "int64"), self.cell(0)
        with self.loop(0, 3) as attempt, self.if_(position.get() < count):
            bits = self.let(select(attempt > 0, most_bits, minimum(most_bits, _CACHED_BITS)))
            size = self.let(const(1) << bits)
            self.map([size], lambda slot: self.store(slots, slot, -1))
            position.set(0)
            room = self.cell(size >> 1)
            probes = self.cell(select(attempt < 2, _PROBES * count, 2**62))
            with self.while_(all_of(position.peek() < count, (room.peek() | probes.peek()) >= 0)):
                i = position.get()
                wanted = self.let(key(i))
                slot = self.cell(self.bucket(wanted, bits, attempt > 1))
                searching = self.cell(True)
                with self.while_(searching.peek()):
                    here = slot.get()
                    held = self.let(slots[here])
                    first = self.let(select(held < 0, i, held))
                    self.store(firsts, i, first)
                    with self.if_(held < 0):
                        self.store(slots, here, i)
                        room.add(-1)
                    searching.set(negate(equal(key(first), wanted)))
                    slot.set((here + 1) & (size - 1))
                    probes.add(-1)
                position.add(1)
