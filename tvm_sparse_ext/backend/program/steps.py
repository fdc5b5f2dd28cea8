"""The statements that a program is made of: checks, allocations and calls of kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tvm
import tvm_ffi
from tvm import tirx

from ...ir.scalars import (
    Dim,
    Expr,
    all_of,
    as_expr,
    describe,
    equal,
    same,
    select,
    static,
    symbol,
)
from ...kernels.language.memory import byte_count, fits_in
from ...kernels.language.messages import Text
from ...runtime.native.abi import Slot, Word
from ..code import At, Code, Function
from .frame import FRAME, WEIGHTS, Frame, MemoryPlan, Tensor
from .kernels import Kernel

GROW = "tse_grow"
"""`(slot, bytes, is_result)`, which gives 0 or -1. What the program is linked with provides it."""

FRAME_TENSOR_BYTES = 256
"""A tensor that is never larger, such as a token or a shape, lies in the frame itself."""

_STEPS_PER_PART = 24  # LLVM takes more than linear time on one function


class Steps:
    """Writes steps into parts, functions that it starts as they fill up."""

    #: Whether kernels must start no threads: the steps run on one of the pool, or there is no pool.
    is_serial = False
    holds_tensors_in_frame = True

    def __init__(self, name: str, memory_limit: int) -> None:
        self.frame, self.memory = Frame(), MemoryPlan()
        self.functions: dict[str, Function] = {}
        self.c = Code()
        self.name, self.memory_limit, self._step_count = name, memory_limit, 0
        self._callers: list[Code] = []

    def load(self, value: Dim) -> Expr:
        return self.frame.load(self.c, value)

    def kept(self, value: Expr) -> Expr:
        """A loaded value as a word that later steps can use."""
        word = self.frame.new_word()
        self.frame.store(self.c, word, value)
        return word

    @contextmanager
    def sequence(self) -> Iterator[None]:
        """Steps in here go into parts of their own, which the current function calls in turn."""
        self._callers.append(self.c)
        self.c = Code()
        yield
        self._end_part()
        self.c = self._callers.pop()

    def count_step(self) -> None:
        """Counts a step, and ends the part if it is full. Call it between steps, where nothing that
        has been loaded is used again."""
        self._step_count += 1
        if self._step_count >= _STEPS_PER_PART:
            self._end_part()

    def _end_part(self) -> None:
        name, caller = f"{self.name}.part{len(self.functions)}", self._callers[-1]
        self.functions[name] = Function(name, [FRAME, WEIGHTS], self.c.finish(), self.c)
        caller.pass_on_error(caller.invoke(name, FRAME, WEIGHTS, result="int32"))
        self.c, self._step_count = Code(), 0

    def require_equal(self, left: Dim, right: Dim) -> None:
        if same(left, right):
            return
        name, sizes = f"{self.name}.refuse_size", [self.load(left), self.load(right)]
        if name not in self.functions:
            c, given, expected = Code(), symbol("given"), symbol("expected")
            c.fail("a size is ", given, " where ", expected, " is expected")
            self.functions[name] = Function(name, [given, expected], c.finish(), c)
        with self.c.unless(equal(*sizes)):
            self._leave_by(name, *sizes)

    def require_shape(self, tensor: Tensor, place: int, wanted: Sequence[Dim], text: str) -> None:
        """Checks an input's static sizes. `text` says what it must be."""
        pairs = [
            pair for pair in zip(tensor.sizes, wanted, strict=True) if isinstance(pair[1], int)
        ]
        if not pairs:
            return
        name = f"{self.name}.refuse_shape{len(wanted)}"
        if name not in self.functions:
            c, start, sizes = Code(), symbol("start"), symbol("sizes")
            given = describe([At(c, Word, sizes)[axis] for axis in range(len(wanted))])
            c.fail(Text(start.astype("uint64")), *given[1:])
            self.functions[name] = Function(name, [start, sizes], c.finish(), c)
        with self.c.unless(all_of(*(equal(self.load(size), want) for size, want in pairs))):
            self._leave_by(name, f"{text}, not [", FRAME + 8 * (place + 1))

    def _leave_by(self, refusal: str, *arguments: Expr | str) -> None:
        self.c.invoke(refusal, *arguments, result="int32")
        self.c.throw()

    def allocate(self, sizes: list[Dim], dtype: str, is_result: bool) -> Tensor:
        size = as_expr(byte_count(sizes, dtype))
        fits = fits_in(sizes, dtype, self.memory_limit)
        if (
            self.holds_tensors_in_frame
            and static(fits)
            and (known := static(size)) is not None
            and 0 <= known <= FRAME_TENSOR_BYTES
        ):
            return Tensor(self.frame.reserve(-(-known // 8)), sizes, dtype)
        number = self.memory.take(tvm_ffi.structural_hash(size, map_free_vars=True), is_result)
        self.make_room(number, sizes, dtype, is_result)
        return self.in_slot(number, sizes, dtype)

    def make_room(self, slot: int, sizes: list[Dim], dtype: str, is_result: bool) -> None:
        c, address = self.c, self.memory.address_of(slot)
        # Unsigned, so that a size over the limit is too large for any slot. `GROW` refuses it.
        needed = self.needed_bytes(sizes, dtype)
        with c.if_(_unsigned(c, needed) >= _unsigned(c, At(c, Slot, address).capacity)):
            c.pass_on_error(c.invoke(GROW, address, needed, is_result, result="int32"))

    def needed_bytes(self, sizes: list[Dim], dtype: str) -> Expr:
        """The bytes of a tensor, or -1 if it is over the limit."""
        fits = fits_in(sizes, dtype, self.memory_limit)
        return self.c.let(self.load(select(fits, byte_count(sizes, dtype), -1)))

    def in_slot(self, slot: int, sizes: list[Dim], dtype: str) -> Tensor:
        address = self.frame.word_at(self.memory.address_of(slot))
        return Tensor(address, sizes, dtype, frozenset([slot]))

    def copy_bytes(self, c: Code, target: Expr, source: Expr, size: Expr) -> None:
        c.invoke("memcpy", target, source, size)

    def clear_bytes(self, c: Code, target: Expr, size: Expr) -> None:
        c.invoke("memset", target, 0, size)

    def elements(self, tensor: Tensor, count: int) -> list[Expr]:
        """The first elements of a tensor of integers or bools, loaded."""
        address, step = self.load(tensor.address), tvm.DataType(tensor.dtype).itemsize
        dtype = "uint8" if tensor.dtype == "bool" else tensor.dtype
        return [self.c.read(address + i * step, dtype) for i in range(count)]

    def call(self, kernel: Kernel, operands: Sequence[Tensor | Expr]) -> None:
        """Adds the call of a kernel. The operands include the results."""
        c = self.c
        shapes = [x.sizes if isinstance(x, Tensor) else [x] for x in operands]
        for pair in kernel.unproven_sizes(shapes):
            self.require_equal(*pair)
        arguments = [
            tirx.reinterpret("handle", self.load(x.address).astype("uint64"))
            if isinstance(x, Tensor)
            else self.load(x)
            for x in [*operands, *kernel.sizes_for(shapes)]
        ]
        if kernel.takes_table:
            table = At(c, Word, self.frame.reserve(len(arguments)))
            for place, argument in enumerate(arguments):
                table[place] = argument
            arguments = [tirx.reinterpret("handle", table.pointer.astype("uint64"))]
        c.pass_on_error(c.let(tirx.call_extern("int32", kernel.symbol, *arguments)))


def _unsigned(c: Code, value: Expr) -> Expr:
    return c.cell(value).get().astype("uint64")  # TVM fails on the cast of a negative constant
