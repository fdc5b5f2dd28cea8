"""The primitives on a GPU."""

import operator
from collections.abc import Callable, Sequence

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    any_of,
    bit_length,
    equal,
    maximum,
    minimum,
    negate,
)
from .gpu_segments import GpuSegments
from .gpu_threads import BLOCK_THREADS, WARPS, Block, Combine
from .primitives import Item

_SHORTEST_CHUNK, _MOST_CHUNKS = 16 * BLOCK_THREADS, 1024


class Gpu(GpuSegments):
    sort_digit_bits = 4
    sort_run = 64

    # Checks

    def _lowest(self, initial: Sequence[Dim], launch: Callable[[Buffer], None]) -> list[Expr]:
        """The values of some words after a launch. It may lower them only as it gives up, so that a
        hasty run need not wait."""
        words, careful = self.stack([len(initial)], "int64"), self.host.is_careful()
        on_device = self.scratch(words.shape, "int64")
        for place, value in enumerate(initial):
            self.store(words, place, value)
        with self.if_(careful):
            self.upload(on_device, words)
        launch(on_device)
        with self.if_(careful):
            self.download(words, on_device)
        return [self.let(words[place]) for place in range(len(initial))]

    def find(self, count: Dim, *predicates: Item) -> list[Expr]:
        def note_hits(firsts: Buffer, position: Expr) -> None:
            for which, predicate in enumerate(predicates):
                with self.if_(predicate(position)):
                    self.lower_to(firsts, which, position)
                    self.host.give_up()

        return self._lowest(
            [count] * len(predicates), lambda out: self.map([count], lambda i: note_hits(out, i))
        )

    def map_with_alarm(
        self, shape: Sequence[Dim], body: Callable[..., None], cost: Dim = 1
    ) -> Expr:
        def launch(is_quiet: Buffer) -> None:
            def alarm() -> None:
                self.store(is_quiet, 0, 0)
                self.host.give_up()

            self.map(shape, lambda *index: body(alarm, *index))

        return equal(self._lowest([1], launch)[0], 0)

    # Sums. A block takes a chunk, and few chunks are left for one block.

    def _chunks(self, count: Dim) -> tuple[Expr, Expr]:
        """The number of chunks, which is never zero, and their length."""
        length = self.let(maximum((count + _MOST_CHUNKS - 1) // _MOST_CHUNKS, _SHORTEST_CHUNK))
        return self.let(maximum((count + length - 1) // length, 1)), length

    def _fold(self, block: Block, begin: Dim, end: Dim, value: Item, combine: Combine) -> Expr:
        total = self.cell(0)
        with self.strided(begin + block.thread, end, BLOCK_THREADS) as i:
            total.set(combine(total.get(), self.let(value(i))))
        return block.reduce(total.get(), combine)

    def _fold_chunks(
        self, count: Dim, value: Item, combine: Combine, emit: Callable[[Expr], None]
    ) -> None:
        """Calls `emit` on the device with all the values combined, starting from zero."""
        chunks, length = self._chunks(count)
        partial = self.scratch([_MOST_CHUNKS], "int64")
        with self.launch(chunks, 8 * WARPS) as block:
            begin = self.let(block.index * length)
            total = self._fold(block, begin, minimum(begin + length, count), value, combine)
            with self.if_(equal(block.thread, 0)):
                self.store(partial, block.index, total)
                with self.if_(equal(chunks, 1)):
                    emit(total)
        with self.if_(chunks > 1), self.launch(1, 8 * WARPS) as block:
            total = self._fold(block, 0, chunks, partial.__getitem__, combine)
            with self.if_(equal(block.thread, 0)):
                emit(total)

    def total(self, count: Dim, value: Item, emit: Callable[[Expr], None]) -> None:
        self._fold_chunks(count, value, operator.add, emit)

    def highest_bit(self, count: Dim, key: Item) -> Expr:
        bits = self.scratch([1], "int64")
        self._fold_chunks(count, key, operator.or_, lambda all_: self.store(bits, 0, all_))
        return bit_length(self.read(bits, 0))

    def scan(self, count: Dim, value: Item, emit: Callable[[Expr, Expr], None]) -> None:
        chunks, length = self._chunks(count)
        partial = self.scratch([_MOST_CHUNKS], "int64")
        with self.launch(chunks - 1, 8 * WARPS) as block:  # nothing follows the last
            begin = self.let(block.index * length)
            total = self._fold(block, begin, begin + length, value, operator.add)
            with self.if_(equal(block.thread, 0)):
                self.store(partial, block.index, total)
        with self.launch(chunks, 16 * WARPS) as block:
            running = self.cell(
                self._fold(block, 0, block.index, partial.__getitem__, operator.add)
            )
            end = self.let(minimum((block.index + 1) * length, count))
            with self.strided(block.index * length, end, BLOCK_THREADS) as tile:
                position, own = self.let(tile + block.thread), self.cell(0)
                with self.if_(position < end):
                    own.set(value(position))
                before, total = block.scan(own.get())
                with self.if_(position < end):
                    emit(position, self.let(running.get() + before))
                running.add(total)

    # Primitives that sort

    def scatter(self, count: Dim, target: Item, value: Item, output: Buffer) -> None:
        order, targets = self.sorted_order(count, target, bit_length(output.shape[0]))

        def write_last(rank: Expr) -> None:
            later = targets[minimum(rank + 1, count - 1)]
            with self.if_(any_of(equal(rank, count - 1), later > targets[rank])):
                self.store(output, targets[rank], value(order[rank]))

        self.map([count], write_last)

    def sort(self, count: Dim, key: Item, key_count: Dim, starts: Buffer, ranks: Buffer) -> None:
        order, keys = self.sorted_order(count, key, bit_length(key_count))
        self.map([count], lambda rank: self.store(ranks, order[rank], rank))
        self.segment_starts(count, keys.__getitem__, key_count, starts)

    def first_occurrences(self, count: Dim, key: Item, firsts: Buffer) -> None:
        order, keys = self.sorted_order(count, key, self.highest_bit(count, key))

        def note_first(rank: Expr) -> None:
            own = self.let(keys[rank])
            first = self.partition_point(0, rank, lambda earlier: negate(equal(keys[earlier], own)))
            self.store(firsts, order[rank], order[first])

        self.map([count], note_first)
