"""The primitives on a GPU.

No thread waits for another and none uses an atomic: each step is a launch of its own, in which
threads write different places or the same value. So results never vary from run to run.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    bit_length,
    const,
    equal,
    maximum,
    minimum,
    negate,
    product,
    ravel,
    select,
    unravel,
)
from .long_sums import Runs
from .primitives import Item, Job, JobKind, Primitives, Reduction

BLOCK_THREADS = 256
"""A grid may have 2^31 - 1 blocks, so one thread an element suffices for any tensor that fits."""

_FAN_IN = 512
_SCAN_RUN = 16  # int64 values in one 128-byte line
_DEVICE_ID, _DEVICE_TYPE = 9, 10  # kDLTensorDeviceId, kDLTensorDeviceType


class Gpu(Primitives):
    sort_digit_bits = 4
    sort_run = 64

    def __init__(self, node: str = "") -> None:
        super().__init__(node)
        self._on_device = False

    # Memory

    def local(self, shape: Sequence[int], dtype: str, name: str = "local") -> Buffer:
        if not self._on_device:
            return self.stack(shape, dtype)  # TVM would allocate it on the device
        buffer = tirx.decl_buffer(shape, dtype, name, scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def _describe(self, pointer: Expr, size: Dim) -> Expr:
        """A DLTensor of `size` bytes on the device that the kernel was called for."""
        shape = tirx.tvm_stack_make_shape(as_expr(size))
        no_strides, byte = const(0, "int32"), const(0, "uint8")
        return tirx.tvm_stack_make_array(pointer, shape, no_strides, 1, byte, const(0, "int32"))

    def scratch(self, shape: Sequence[Dim], dtype: str) -> Buffer:
        device = [self._device_field(field) for field in (_DEVICE_TYPE, _DEVICE_ID)]
        return self.workspace(shape, dtype, "scratch", device)

    def _device_field(self, field: int) -> Expr:
        # A kernel learns its device only from a tensor that TVM describes for a packed call.
        probe = self._describe(tirx.reinterpret("handle", const(0, "uint64")), 0)
        value = tirx.tvm_struct_get(probe, 0, field, "int32")
        return self.let(tirx.call_packed("vm.builtin.copy", value))

    def _copy(self, direction: str, address: Expr, host: Buffer) -> None:
        size = self.let(as_expr(product(host.shape)) * tvm.DataType(str(host.dtype)).itemsize)
        with self.if_(size > 0):
            tensor = self._describe(tirx.reinterpret("handle", address), size)
            self.run(
                tirx.call_packed(f"runtime.TVMTensorCopy{direction}Bytes", tensor, host.data, size)
            )

    def read(self, buffer: Buffer, *index: Dim) -> Expr:
        dtype = str(buffer.dtype)
        offset = ravel(index, buffer.shape) * tvm.DataType(dtype).itemsize
        host = self.stack([1], dtype)
        self._copy("To", self.address(buffer.data) + offset.astype("uint64"), host)
        return self.let(host[0])

    def fetch(self, buffer: Buffer) -> Buffer:
        host = self.workspace(buffer.shape, str(buffer.dtype), "host")
        self._copy("To", self.address(buffer.data), host)
        return host

    def publish(self, buffer: Buffer, fill: Callable[[Buffer], None]) -> None:
        host = self.workspace(buffer.shape, str(buffer.dtype), "host")
        fill(host)
        self._copy("From", self.address(buffer.data), host)

    def write(self, buffer: Buffer, index: Dim | Sequence[Dim], value: Dim) -> None:
        value = self.let(value)
        self.map([], lambda: self.store(buffer, index, value))

    # Primitives

    def map(self, shape: Sequence[Dim], body: Callable[..., None], cost: Dim = 1) -> None:
        shape = [self.let(size) for size in shape]
        count = self.let(product(shape))
        with self.if_(count > 0):
            blocks = self.let((count + BLOCK_THREADS - 1) // BLOCK_THREADS)
            with self._threads("blockIdx.x", blocks) as block:
                with self._threads("threadIdx.x", const(BLOCK_THREADS)) as thread:
                    self._on_device = True
                    position = self.let(block * BLOCK_THREADS + thread)
                    with self.if_(position < count):
                        body(*map(self.let, unravel(position, shape)))
                    self._on_device = False

    @contextmanager
    def _threads(self, tag: str, count: Expr) -> Iterator[Expr]:
        axis = tirx.IterVar((const(0), count), tirx.Var(tag, "int64"), 1, tag)
        with self._scope(lambda body: tirx.AttrStmt(axis, "thread_extent", count, body)):
            yield axis.var

    def _reduce(
        self, count: Dim, value: Item, combine: Callable[[Expr, Expr], Expr], initial: Dim
    ) -> Buffer:
        """Leaves the result in the first element of a tensor. Neighbours read neighbours."""
        for width in (_FAN_IN * _FAN_IN, _FAN_IN, 1):
            threads = self.let(maximum(minimum(count, width), 1))
            partial = self.scratch([threads], "int64")

            def fold(
                thread: Expr,
                count: Dim = count,
                value: Item = value,
                threads: Expr = threads,
                partial: Buffer = partial,
            ) -> None:
                result = self.cell(initial)
                with self.loop(0, (count - thread + threads - 1) // threads) as step:
                    result.set(combine(result.get(), self.let(value(thread + step * threads))))
                self.store(partial, thread, result.get())

            self.map([threads], fold)
            count, value = threads, partial.__getitem__
        return partial

    def find(self, count: Dim, *predicates: Item) -> list[Expr]:
        hits = self.scratch([len(predicates)], "int32")
        self.map([len(predicates)], lambda which: self.store(hits, which, 0))

        def note_hits(position: Expr) -> None:
            for which, predicate in enumerate(predicates):
                with self.if_(predicate(position)):
                    self.store(hits, which, 1)

        self.map([count], note_hits)
        found, firsts = self.fetch(hits), []
        for which, predicate in enumerate(predicates):
            first = self.cell(count)
            with self.if_(found[which] > 0):
                first.set(self._first(count, predicate))
            firsts.append(first.get())
        return firsts

    def _first(self, count: Dim, predicate: Item) -> Expr:
        least = self._reduce(count, lambda i: select(predicate(i), i, count), minimum, count)
        return self.read(least, 0)

    def total(self, count: Dim, value: Item, emit: Callable[[Expr], None]) -> None:
        result = self._reduce(count, value, operator.add, 0)
        self.map([], lambda: emit(result[0]))

    def highest_bit(self, count: Dim, key: Item) -> Expr:
        return bit_length(self.read(self._reduce(count, key, operator.or_, 0), 0))

    def scan(self, count: Dim, value: Item, emit: Callable[[Expr, Expr], None]) -> None:
        # A tree of sums, its levels end to end. Going up adds each run; going down makes the
        # children of each node running totals, starting from that of the node.
        tree = self.scratch([count // (_SCAN_RUN - 1) + 2 * _SCAN_RUN], "int64")

        def runs(size: Dim) -> Expr:
            return self.let(maximum((size + _SCAN_RUN - 1) // _SCAN_RUN, 1))

        def add_up(size: Dim, child: Item, parents: Dim) -> None:
            def body(run: Expr) -> None:
                subtotal = self.cell(0)
                with self.loop(run * _SCAN_RUN, minimum((run + 1) * _SCAN_RUN, size)) as i:
                    subtotal.add(child(i))
                self.store(tree, parents + run, subtotal.get())

            self.map([runs(size)], body)

        def hand_down(
            size: Dim, child: Item, parents: Dim, give: Callable[[Expr, Expr], None]
        ) -> None:
            def body(run: Expr) -> None:
                running = self.cell(tree[parents + run])
                with self.loop(run * _SCAN_RUN, minimum((run + 1) * _SCAN_RUN, size)) as i:
                    element = self.let(child(i))
                    give(i, running.get())
                    running.add(element)

            self.map([runs(size)], body)

        add_up(count, value, 0)
        starts, top = self.stack([2 * _SCAN_RUN], "int64"), self.cell(0)
        self.store(starts, 0, 0)
        self.store(starts, 1, runs(count))
        with self.while_(starts[top.peek() + 1] - starts[top.peek()] > 1):
            begin, end = self.let(starts[top.get()]), self.let(starts[top.get() + 1])
            add_up(end - begin, lambda i: tree[begin + i], end)
            top.add(1)
            self.store(starts, top.get() + 1, end + runs(end - begin))
        self.write(tree, self.let(starts[top.get()]), 0)
        with self.while_(top.peek() > 0):
            top.add(-1)
            low, high = self.let(starts[top.get()]), self.let(starts[top.get() + 1])
            hand_down(
                high - low, lambda i: tree[low + i], high, lambda i, s: self.store(tree, low + i, s)
            )
        hand_down(count, value, 0, emit)

    def scatter(self, count: Dim, target: Item, value: Item, output: Buffer) -> None:
        order, targets = self.sorted_order(count, target, bit_length(output.shape[0]))

        def write_last(rank: Expr) -> None:
            later = targets[minimum(rank + 1, count - 1)]
            with self.if_(any_of(equal(rank, count - 1), later > targets[rank])):
                self.store(output, targets[rank], value(order[rank]))

        self.map([count], write_last)

    def segment_starts(self, count: Dim, key: Item, key_count: Dim, starts: Buffer) -> None:
        def mark(i: Expr) -> None:
            with self.if_(any_of(equal(i, 0), key(maximum(i - 1, 0)) < key(i))):
                self.store(starts, key(i), i)

        def search_unmarked(k: Expr) -> None:
            with self.if_(starts[k] < 0):
                self.store(starts, k, self.lower_bound(count, key, k))

        self.map([key_count + 1], lambda k: self.store(starts, k, -1))
        self.map([count], mark)
        self.map([key_count + 1], search_unmarked)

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

    def reduce_segments(
        self, count: Dim, segment: Item, segment_count: Dim, reduction: Reduction
    ) -> None:
        starts = self.scratch([segment_count + 1], "int64")
        self.segment_starts(count, segment, segment_count, starts)
        self.map(
            [segment_count, reduction.width],
            lambda s, column: self._reduce_cell(starts[s], starts[s + 1], s, column, reduction),
        )

    def _reduce_cell(
        self,
        begin: Expr,
        end: Expr,
        segment: Expr,
        column: Expr,
        reduction: Reduction,
        visit: Callable[[Expr], None] = lambda entry: None,
    ) -> None:
        """Neighbouring threads take neighbouring columns, so their loads and stores coalesce."""
        total = self.cell(reduction.initial)
        tallies = [self.cell(const(0, dtype)) for dtype in reduction.tallies]
        added = [total, *tallies] if reduction.adds else tallies
        runs, next_entry = Runs(self, [(cell.buffer, 1) for cell in added]), self.cell(begin)
        with runs.until(next_entry, self.let(end)) as stop:
            with self.loop(next_entry.get(), stop) as entry:
                visit(entry)
                update, addends = reduction.step(entry)
                total.set(update(total.get(), column))
                for tally, addend in zip(tallies, addends, strict=True):
                    tally.add(addend)
            next_entry.set(stop)
        reduction.finish(segment, *(tally.get() for tally in tallies))(total.get(), column)

    def reduce_jobs(self, table: Buffer, kinds: Sequence[JobKind]) -> None:
        cells = self.cell(0)
        for kind in kinds:
            with self.loop(kind.jobs.start, kind.jobs.stop) as job:
                self.store(table, [job, Job.START], cells.get())
                cells.add(table[job, Job.SEGMENTS] * kind.width)
        shared = self.scratch(table.shape, "int64")

        def reduce_cell(position: Expr) -> None:
            job = self.let(
                self.lower_bound(table.shape[0], lambda j: shared[j, Job.START], position + 1) - 1
            )
            for kind in kinds:
                with self.if_(all_of(job >= kind.jobs.start, job < kind.jobs.stop)):
                    self._reduce_job_cell(
                        shared, kind, job, self.let(position - shared[job, Job.START])
                    )

        self._copy("From", self.address(shared.data), table)
        self.map([cells.get()], reduce_cell)
        self._copy("To", self.address(shared.data), table)

    def _reduce_job_cell(self, table: Buffer, kind: JobKind, job: Expr, cell: Expr) -> None:
        segment, reduction = kind.describe(table, job)
        count, segments = self.let(table[job, Job.ENTRIES]), self.let(table[job, Job.SEGMENTS])
        row, column = map(self.let, unravel(cell, [segments, kind.width]))
        # With the two ends fixed, the rows' ranges tile the entries even if those are not sorted.
        begin = select(equal(row, 0), 0, self.lower_bound(count, segment, row))
        end = select(equal(row, segments - 1), count, self.lower_bound(count, segment, row + 1))

        def check(entry: Expr) -> None:
            with self.if_(negate(equal(segment(entry), row))):
                self.store(table, [job, Job.IRREGULAR], 1)

        self._reduce_cell(begin, end, row, column, reduction, check)
