"""The parallel primitives that every algorithm is written on.

A kernel's own statements run on the host. Only the callbacks given to a primitive run on the
device, so only they may touch tensors; the host sees elements through `read` and `fetch`.
A primitive may write a callback's statements more than once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from tvm import tirx

from ...ir.scalars import Buffer, Dim, Expr, as_expr, const, minimum, select
from .builder import Builder

FIBONACCI = 0x9E3779B97F4A7C15 - 2**64

Item = Callable[[Expr], Expr]
"""Gives a value for a position."""


@dataclass(frozen=True)
class Reduction:
    """How the entries of one segment combine into one row of `width` columns."""

    width: Dim
    initial: Expr
    #: entry -> ((accumulator, column) -> accumulator, what the entry adds to each tally)
    step: Callable[[Expr], tuple[Callable[[Expr, Expr], Expr], Sequence[Expr]]]
    #: (segment, *tallies) -> ((accumulator, column) -> None), which stores the result
    finish: Callable[..., Callable[[Expr, Expr], None]]
    #: The dtypes of the scalars that are added up for each segment, such as a count.
    tallies: Sequence[str] = ("int64",)
    #: Whether a step adds to the accumulator, which starts at zero. See `long_sums`.
    adds: bool = False


class Job(IntEnum):
    """The leading columns of a table of segmented reductions, which has a row for each."""

    ENTRIES = 0
    SEGMENTS = 1
    #: Becomes 1 when the entries' segments turn out not to be sorted and in range.
    IRREGULAR = 2
    #: For the primitive's own use.
    START = 3


@dataclass(frozen=True)
class JobKind:
    """Consecutive jobs that share their code."""

    jobs: range
    width: int
    #: How much dearer an entry is than one whose row is in the cache.
    latency: int
    #: (table, job) -> (the segment of an entry, the reduction)
    describe: Callable[[Buffer, Expr], tuple[Item, Reduction]]


class Primitives(Builder, ABC):
    """A `Builder` that also knows how one kind of device runs things in parallel."""

    #: For `sorted_order`: the bits that one pass sorts by, and the keys that one thread takes.
    sort_digit_bits: int
    sort_run: int

    @abstractmethod
    def read(self, buffer: Buffer, *index: Dim) -> Expr:
        """One element of a tensor, on the host."""

    @abstractmethod
    def fetch(self, buffer: Buffer) -> Buffer:
        """A small tensor, on the host."""

    @abstractmethod
    def publish(self, buffer: Buffer, fill: Callable[[Buffer], None]) -> None:
        """Sets a small tensor to what `fill` stores, on the host, in the array that it is given."""

    @abstractmethod
    def write(self, buffer: Buffer, index: Dim | Sequence[Dim], value: Dim) -> None:
        """Sets one element of a tensor from the host."""

    @abstractmethod
    def scratch(self, shape: Sequence[Dim], dtype: str) -> Buffer:
        """A temporary tensor that lasts until the enclosing scope ends."""

    @abstractmethod
    def map(self, shape: Sequence[Dim], body: Callable[..., None], cost: Dim = 1) -> None:
        """Runs `body(*coordinates)` in any order. `cost` is its work, in element copies."""

    @abstractmethod
    def find(self, count: Dim, *predicates: Item) -> list[Expr]:
        """For each predicate, the first position where it holds, or `count`. It should seldom
        hold: a GPU program goes on without waiting for the answer, and starts again if one does."""

    @abstractmethod
    def total(self, count: Dim, value: Item, emit: Callable[[Expr], None]) -> None:
        """Calls `emit` once, on the device, with the sum of int64 values."""

    @abstractmethod
    def highest_bit(self, count: Dim, key: Item) -> Expr:
        """The bits that it takes to tell all the int64 keys apart, on the host."""

    @abstractmethod
    def scan(self, count: Dim, value: Item, emit: Callable[[Expr, Expr], None]) -> None:
        """Calls `emit(position, sum of the int64 values before it)` for each position."""

    @abstractmethod
    def scatter(self, count: Dim, target: Item, value: Item, output: Buffer) -> None:
        """Sets `output[target(i)] = value(i)`. Among equal targets the last wins."""

    @abstractmethod
    def segment_starts(self, count: Dim, key: Item, key_count: Dim, starts: Buffer) -> None:
        """For sorted keys in [0, key_count), sets `starts[k]`, for k up to and including
        `key_count`, to the number of keys below k."""

    @abstractmethod
    def sort(self, count: Dim, key: Item, key_count: Dim, starts: Buffer, ranks: Buffer) -> None:
        """A stable sort of keys in [0, key_count). Sets `ranks[i]` to the sorted position of
        item i, and `starts` as `segment_starts` does."""

    @abstractmethod
    def first_occurrences(self, count: Dim, key: Item, firsts: Buffer) -> None:
        """Sets `firsts[i]` to the first position whose int64 key equals that of i."""

    @abstractmethod
    def reduce_segments(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        """Reduces, in order, the entries of each segment. Segments are sorted and in range."""

    @abstractmethod
    def reduce_jobs(self, table: Buffer, kinds: Sequence[JobKind]) -> None:
        """Many segmented reductions in one launch, on segments that nobody has checked.

        `table` is on the host. The results of a job that it then marks irregular mean nothing.
        """

    def share(self, array: Buffer) -> Buffer:
        """A small array of the host's, for callbacks to read."""
        return array

    def aligned(self, address: Expr, alignment: int) -> Expr:
        """The address of a whole tensor, with a hint that its rows start at multiples of this."""
        return address

    def map_with_alarm(
        self, shape: Sequence[Dim], body: Callable[..., None], cost: Dim = 1
    ) -> Expr:
        """Runs `body(alarm, *coordinates)`, and says whether any has called `alarm()`."""
        has_rung = self.stack([1], "int64")
        self.store(has_rung, 0, 0)
        self.map(shape, lambda *index: body(lambda: self.store(has_rung, 0, 1), *index), cost)
        return self.let(has_rung[0]) > 0

    def wrapped(self, value: Expr) -> Expr:
        """A uint64 expression whose arithmetic may wrap, kept from TVM's simplifier."""
        return self.cell(value).get()

    def mixed(self, word: Expr) -> Expr:
        """A uint64 whose high bits depend on all those of another. No two words give the same."""
        folded = word ^ word >> const(32, "uint64")
        return self.wrapped(folded * tirx.reinterpret("uint64", const(FIBONACCI)))

    def bucket(self, key: Expr, bits: Dim, mixes_well: Expr | bool = True) -> Expr:
        """Spreads int64 keys over `2^bits` places of a hash table. Unless it `mixes_well`, keys
        that are a Fibonacci number apart go to one place."""
        word = self.cell(key.astype("uint64"))
        with self.if_(mixes_well):
            word.set(self.mixed(word.get()))
        mixed = self.mixed(word.get())
        return self.let((mixed >> as_expr(64 - bits).astype("uint64")).astype("int64"))

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        """A hint that an element will be read soon. The index need not be in range."""

    def spread(self, count: Dim, target: Item, value: Item, default: Item, output: Buffer) -> None:
        """Fills a vector with `default(place)`, but `value(i)` at each increasing `target(i)`."""
        self.map(output.shape, lambda place: self.store(output, place, default(place)))
        self.map([count], lambda i: self.store(output, target(i), value(i)))

    def count(self, count: Dim, predicate: Item, size: Buffer, plus: Dim = 0) -> None:
        """Sets `size[0]` to the number of positions where the predicate holds, plus `plus`."""
        self.total(
            count, lambda i: predicate(i).astype("int64"), lambda n: self.store(size, 0, n + plus)
        )

    def sorted_order(self, count: Dim, key: Item, bits: Expr) -> tuple[Buffer, Buffer]:
        """A stable radix sort by the low `bits` of int64 keys, taken as unsigned. Returns the
        positions in sorted order, and their keys."""
        digit_bits, run_length = self.sort_digit_bits, self.sort_run
        digits, runs = 1 << digit_bits, self.let((count + run_length - 1) // run_length)
        passes = self.let((bits + digit_bits - 1) // digit_bits)
        # Two halves, read and written in turn so that the last pass writes the first.
        order, keys = (self.scratch([2 * count], "int64") for _ in range(2))
        counts, cursors = (self.scratch([digits * runs], "int64") for _ in range(2))
        first = self.let((passes & 1) * count)

        def start_with(i: Expr) -> None:
            self.store(order, first + i, i)
            self.store(keys, first + i, key(i))

        self.map([count], start_with)
        with self.loop(0, passes) as step:
            source = self.let(((passes - step) & 1) * count)
            target, shift = self.let(count - source), self.let(step * digit_bits)

            def each_key(run: Expr, start: Item, visit: Callable[[Expr, Expr], None]) -> Buffer:
                tally = self.local([digits], "int64")
                with self.loop(0, digits) as digit:
                    self.store(tally, digit, start(digit))
                with self.loop(run * run_length, minimum((run + 1) * run_length, count)) as i:
                    digit = self.let((keys[source + i] >> shift) & (digits - 1))
                    so_far = self.let(tally[digit])
                    visit(source + i, target + so_far)
                    self.store(tally, digit, so_far + 1)
                return tally

            def count_digits(run: Expr) -> None:
                tally = each_key(run, lambda _: tirx.const(0, "int64"), lambda *_: None)
                with self.loop(0, digits) as digit:
                    self.store(counts, digit * runs + run, tally[digit])

            def move(old: Expr, new: Expr) -> None:
                self.store(order, new, order[old])
                self.store(keys, new, keys[old])

            def move_run(run: Expr) -> None:
                each_key(run, lambda digit: cursors[digit * runs + run], move)

            self.map([runs], count_digits, cost=run_length)
            self.scan(digits * runs, counts.__getitem__, lambda i, s: self.store(cursors, i, s))
            self.map([runs], move_run, cost=4 * run_length)
        return order, keys

    def reduce_unsorted(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        """`reduce_segments` for segments in any order. An entry of a negative one is left out."""
        starts = self.scratch([segment_count + 2], "int64")
        ranks, order = (self.scratch([count], "int64") for _ in range(2))
        self.sort(
            count,
            lambda i: select(segment(i) < 0, segment_count, segment(i)),
            segment_count + 1,
            starts,
            ranks,
        )
        self.map([count], lambda i: self.store(order, ranks[i], i))
        in_order = replace(reduction, step=lambda rank: reduction.step(self.let(order[rank])))
        self.reduce_segments(
            self.read(starts, segment_count),
            lambda rank: segment(order[rank]),
            segment_count,
            in_order,
        )

    def compact(self, count: Dim, keep: Item, emit: Callable[[Expr, Expr], None]) -> None:
        """Calls `emit(position, number kept before it)` for each position that is kept."""

        def emit_kept(position: Expr, rank: Expr) -> None:
            with self.if_(keep(position)):
                emit(position, rank)

        self.scan(count, lambda i: keep(i).astype("int64"), emit_kept)

    def lower_bound(self, count: Dim, key: Item, wanted: Dim) -> Expr:
        """The number of sorted keys below `wanted`, for use inside a callback."""
        return self.partition_point(0, count, lambda i: key(i) < wanted)

    def partition_point(self, begin: Dim, end: Dim, is_before: Item) -> Expr:
        """The first position in [begin, end) where `is_before` fails, or `end`, by bisection."""
        low, high = self.cell(begin), self.cell(end)
        with self.while_(low.peek() < high.peek()):
            middle = self.let(tirx.shift_right(low.get() + high.get(), 1))
            before = self.let(is_before(middle))
            low.set(select(before, middle + 1, low.get()))
            high.set(select(before, high.get(), middle))
        return low.get()
