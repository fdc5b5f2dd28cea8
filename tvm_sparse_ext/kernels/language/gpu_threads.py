"""Launches on a GPU, and how the threads of a block work together.

Values meet in a fixed order, and the one atomic is a minimum. So results never vary between runs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import tvm
from tvm import tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    as_expr,
    const,
    dtype_of,
    equal,
    maximum,
    minimum,
    product,
    ravel,
    select,
    static,
    unravel,
)
from ...ir.targets import in_gpu_program
from .builder import Builder
from .gpu_host import Host, ProgramHost, VmHost
from .primitives import Item, Primitives

WARP, BLOCK_THREADS = 32, 256
WARPS = BLOCK_THREADS // WARP
VECTOR_BYTES = 16
"""The most that a thread loads at once. A program aligns each tensor to it."""

Combine = Callable[[Expr, Expr], Expr]


def promise_alignment(pointer: Expr, alignment: int) -> Expr:
    """The pointer, declared aligned, so that nvcc joins neighbouring loads where TVM could not."""
    return tirx.call_pure_extern(
        "handle", "__builtin_assume_aligned", pointer, const(alignment, "int32")
    )


class Block:
    """The threads of one block. All of them must reach each call of a method together. For
    `reduce_warp`, all those of a warp must."""

    def __init__(self, k: Builder, index: Expr, thread: Expr, shared_bytes: int) -> None:
        self._k, self.index, self.thread = k, index, thread
        self.warp, self.lane = k.let(thread >> 5), k.let(thread & (WARP - 1))
        self._used, self._room = 0, shared_bytes
        if shared_bytes:
            words = tirx.decl_buffer([shared_bytes // 8], "int64", scope="shared", layout=None)
            k.emit(tirx.AllocBuffer(words))
            # Behind a pointer, or TVM would add barriers of its own, in branches too.
            self._memory = k.view(
                promise_alignment(words.data, VECTOR_BYTES), [shared_bytes], "uint8"
            )

    def shared(self, shape: Sequence[int], dtype: str) -> Buffer:
        """An array that all the block's threads see."""
        size, start = int(product(shape)) * tvm.DataType(dtype).itemsize, self._used
        self._used += size + -size % VECTOR_BYTES
        assert self._used <= self._room
        return self._k.view(tirx.address_of(self._memory[start]), shape, dtype, "shared")

    def barrier(self) -> None:
        self._k.run(tirx.call_extern("void", "__syncthreads"))

    def count(self, holds: Expr) -> Expr:
        """The number of threads in which a condition holds. It is a barrier too."""
        votes = tirx.call_extern("int32", "__syncthreads_count", holds.astype("int32"))
        return self._k.let(votes).astype("int64")

    def _shuffle(self, kind: str, value: Expr, distance: int) -> Expr:
        operands = const(2**WARP - 1, "uint32"), value, const(distance, "int32")
        return self._k.cell(
            tirx.call_extern(dtype_of(value), f"__shfl_{kind}_sync", *operands)
        ).get()

    def reduce_warp(self, value: Expr, combine: Combine) -> Expr:
        total = self._k.cell(value)
        for distance in (16, 8, 4, 2, 1):
            total.set(combine(total.get(), self._shuffle("xor", total.get(), distance)))
        return total.get()

    def _exchange(self, value: Expr, places: Buffer) -> None:
        """Puts the value of each warp's last lane in shared memory."""
        self.barrier()
        with self._k.if_(equal(self.lane, WARP - 1)):
            self._k.store(places, self.warp, value)
        self.barrier()

    def reduce(self, value: Expr, combine: Combine) -> Expr:
        """The values of all the threads, combined. Takes a word of shared memory for each warp."""
        k, totals = self._k, self.shared([WARPS], dtype_of(value))
        self._exchange(self.reduce_warp(value, combine), totals)
        total = k.cell(totals[0])
        with k.loop(1, WARPS) as warp:
            total.set(combine(total.get(), k.let(totals[warp])))
        return total.get()

    def scan(self, value: Expr) -> tuple[Expr, Expr]:
        """The sum of the int64 values of the threads before this one, and that of all. Takes a word
        of shared memory for each warp."""
        k, totals, running = self._k, self.shared([WARPS], "int64"), self._k.cell(value)
        for distance in (1, 2, 4, 8, 16):
            earlier = self._shuffle("up", running.get(), distance)
            running.add(select(self.lane >= distance, earlier, 0))
        self._exchange(running.get(), totals)
        total = k.cell(0)
        with k.loop(0, WARPS) as warp:
            own = k.let(totals[warp])
            running.add(select(warp < self.warp, own, 0))
            total.add(own)
        return k.let(running.get() - value), total.get()

    def lower_bound(self, count: Expr, key: Item, wanted: Expr) -> Expr:
        """The number of sorted keys below `wanted`, with a probe for each thread in each step.
        Even for keys that are not sorted, it does not fall as `wanted` grows."""
        k = self._k
        low, high = k.cell(0), k.cell(count)
        with k.while_(low.peek() < high.peek()):
            begin, end = low.get(), high.get()
            step = k.let((end - begin + BLOCK_THREADS - 1) // BLOCK_THREADS)
            probe, is_below = k.let(begin + (self.thread + 1) * step - 1), k.cell(False)
            with k.if_(probe < end):
                is_below.set(key(probe) < wanted)
            low.set(begin + self.count(is_below.get()) * step)
            high.set(minimum(low.get() + step - 1, end))
        return low.get()


class GpuThreads(Primitives):
    """The primitives that only move data or launch."""

    def __init__(self, node: str = "") -> None:
        super().__init__(node)
        self.host: Host = (ProgramHost if in_gpu_program() else VmHost)(self)
        self._on_device = False

    # Memory

    def local(self, shape: Sequence[int], dtype: str, name: str = "local") -> Buffer:
        if not self._on_device:
            return self.stack(shape, dtype)  # TVM would allocate it on the device
        buffer = tirx.decl_buffer(shape, dtype, name, scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def scratch(self, shape: Sequence[Dim], dtype: str) -> Buffer:
        return self.workspace(shape, dtype, "scratch", self.host.device())

    def aligned(self, address: Expr, alignment: int) -> Expr:
        if not in_gpu_program():  # the VM may be given any tensor
            return address
        return promise_alignment(tirx.reinterpret("handle", address), alignment)

    def _size_of(self, buffer: Buffer) -> Expr:
        return self.let(product(buffer.shape) * tvm.DataType(str(buffer.dtype)).itemsize)

    def upload(self, buffer: Buffer, source: Buffer) -> None:
        self.host.upload(
            self.address(buffer.data), self.address(source.data), self._size_of(source)
        )

    def download(self, target: Buffer, buffer: Buffer, first: Dim = 0) -> None:
        offset = as_expr(first * tvm.DataType(str(buffer.dtype)).itemsize)
        source = self.address(buffer.data) + self.cell(offset).get().astype("uint64")
        self.host.download(self.address(target.data), source, self._size_of(target))

    def read(self, buffer: Buffer, *index: Dim) -> Expr:
        element = self.stack([1], str(buffer.dtype))
        self.download(element, buffer, ravel(index, buffer.shape))
        return self.let(element[0])

    def fetch(self, buffer: Buffer) -> Buffer:
        copy = self.workspace(buffer.shape, str(buffer.dtype), "host")
        self.download(copy, buffer)
        return copy

    def share(self, array: Buffer) -> Buffer:
        copy = self.scratch(array.shape, str(array.dtype))
        self.upload(copy, array)
        return copy

    def publish(self, buffer: Buffer, fill: Callable[[Buffer], None]) -> None:
        source = self.workspace(buffer.shape, str(buffer.dtype), "host")
        fill(source)
        self.upload(buffer, source)

    def write(self, buffer: Buffer, index: Dim | Sequence[Dim], value: Dim) -> None:
        value = self.let(value)
        self.map([], lambda: self.store(buffer, index, value))

    # Launches

    def lanes(self, count: Dim) -> AbstractContextManager[Expr]:
        return self.loop(0, count)  # TVM's CUDA vectors fail for many types

    def unrolled(self, count: int) -> AbstractContextManager[Expr]:
        """A loop that nvcc must unroll, so that the arrays which it indexes stay in registers."""
        return self.loop(0, count, tirx.ForKind.UNROLLED)

    @contextmanager
    def launch(self, blocks: Dim, shared_bytes: int = 0) -> Iterator[Block]:
        """A scope that each thread of `blocks` blocks runs. A grid may have 2^31 - 1 blocks, so a
        thread an element suffices for any tensor."""
        blocks = self.let(blocks)
        with self.if_(blocks > 0):
            # TVM fails on a grid that it knows to be empty, even in a branch that is never taken.
            with self._threads("blockIdx.x", self.let(maximum(blocks, 1))) as index:
                with self._threads("threadIdx.x", const(BLOCK_THREADS)) as thread:
                    self._on_device = True
                    yield Block(self, index, thread, shared_bytes)
                    self._on_device = False

    @contextmanager
    def _threads(self, tag: str, count: Expr) -> Iterator[Expr]:
        # As a loop, since under a `thread_extent` TE would make an int64 of each int32 constant.
        index, kind = tirx.Var("index", "int64"), tirx.ForKind.THREAD_BINDING
        axis = tirx.IterVar((const(0), count), tirx.Var(tag, "int64"), 1, tag)
        with self._scope(lambda body: tirx.For(index, const(0), count, kind, body, axis)):
            yield index

    def map(self, shape: Sequence[Dim], body: Callable[..., None], cost: Dim = 1) -> None:
        self._map(shape, 1, lambda _block, *index: body(*index))

    def map_warps(self, shape: Sequence[Dim], body: Callable[..., None]) -> None:
        """Runs `body(block, *coordinates)` in each lane of a warp."""
        self._map(shape, WARP, body)

    def _map(self, shape: Sequence[Dim], threads: int, body: Callable[..., None]) -> None:
        if 0 in map(static, shape):
            return
        shape, per_block = [self.let(size) for size in shape], BLOCK_THREADS // threads
        count = self.let(product(shape))
        with self.launch((count + per_block - 1) // per_block) as block:
            position = self.let(block.index * per_block + block.thread // threads)
            with self.if_(position < count):
                body(block, *self.coordinates(position, shape))

    @contextmanager
    def strided(self, begin: Dim, end: Dim, step: Dim) -> Iterator[Expr]:
        """A loop in which neighbouring threads take neighbouring elements."""
        begin = self.let(begin)
        with self.loop(0, (end - begin + step - 1) // step) as i:
            yield self.let(begin + i * step)

    def lower_to(self, buffer: Buffer, index: Dim, value: Expr) -> None:
        """Atomically makes an int64 the least of itself and the value."""
        # CUDA has this for `long long` only, and TVM has no word for that type.
        place = tirx.call_extern("uint64", "(long long*)", tirx.address_of(buffer[index]))
        self.run(tirx.call_extern("int64", "atomicMin", place, value))

    def coordinates(self, position: Expr, shape: Sequence[Dim]) -> list[Expr]:
        """As `unravel`, without dividing for leading axes of size 1: a GPU is slow at that."""
        ones = len(list(itertools.takewhile(lambda size: static(size) == 1, shape[:-1])))
        return [const(0)] * ones + [self.let(x) for x in unravel(position, shape[ones:])]
