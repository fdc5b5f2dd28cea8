"""Runs a function on blocks of rows: the native form of `map_rows`.

The function gets a frame of its own, on the stack of whichever thread runs a block. All sizes in
a block are known when it starts, so its slots are laid out then, in one piece of scratch memory.
"""

from collections.abc import Sequence
from ctypes import sizeof
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ...errors import OUT_OF_MEMORY
from ...ir.bindings import callee_name
from ...ir.scalars import (
    Dim,
    Expr,
    all_of,
    any_of,
    as_expr,
    bit_length,
    clamp,
    const,
    equal,
    maximum,
    minimum,
    plain,
    select,
    substitute,
    symbol,
    symbols_in,
)
from ...ir.values import known_shape
from ...kernels.language.cpu_loops import CHUNKS, PARALLEL_WORK
from ...kernels.language.float_mode import flushing
from ...kernels.language.memory import byte_count
from ...runtime.native.abi import Slot, Word
from ..code import At, Code, Function
from .frame import FRAME, WEIGHTS, Shape, Tensor
from .kernels import NeedsTheVm
from .steps import Steps

#: The size of a block's largest tensor. A few such fit the first cache, beside some weights.
_BLOCK_BYTES = 1 << 15
_TILE_ROWS = 6  # of a matrix product
_MOST_BLOCK_ROWS = 32 * _TILE_ROWS
#: A thread's share has at least this many cycles, and unless it is ample, this many rows.
_LEAST_CYCLES, _AMPLE_CYCLES, _LEAST_ROWS = PARALLEL_WORK // 4, 4 * PARALLEL_WORK, 4 * _TILE_ROWS
_MOST_CYCLES = 1 << 24  # for a row or of rows; more changes nothing, and might overflow
_LINE = 64


def kernel_results(body: relax.SeqExpr) -> list[Expr | None]:
    """For each member of a body's tuple, the variable of the kernel that writes just that."""
    values = {b.var: b.value for block in body.blocks for b in block.bindings}

    def source(value: Expr) -> Expr:
        made = values.get(value, value)
        if callee_name(made) == "relax.reshape":
            return source(made.args[0])
        return source(made) if value in values and isinstance(made, tvm.ir.Var) else value

    members = [source(x) for x in values[source(body.body)].fields]
    return [x if callee_name(values.get(x)) == "relax.call_tir" else None for x in members]


class BlockSteps(Steps):
    """The steps for one block. Its frame starts with its first row, its number of rows, and the
    words that the caller passes."""

    is_serial = True

    def __init__(self, name: str, memory_limit: int, passed: int) -> None:
        super().__init__(name, memory_limit)
        self.first_row, self.row_count, *self.passed = (
            self.frame.new_word() for _ in range(2 + passed)
        )
        self._known: set[Expr] = set()
        #: For each slot, the sizes and types of the tensors that take turns in it.
        self._tenants: dict[int, dict[object, tuple[list[Dim], str]]] = {}

    def enter(
        self, function: relax.Function, row_sizes: Sequence[int]
    ) -> tuple[Shape, list[Tensor], list[Tensor]]:
        """The block's sizes, and its parts of the function's operands and results. The caller has
        passed the whole sizes, and then the addresses of those tensors."""
        names = list(function.params[0].ty.values)
        whole, addresses = self.passed[: len(names)], self.passed[len(names) :]
        sizes, skipped = dict(zip(names, whole, strict=True)), {}
        for place in row_sizes:  # one that is not the number of rows is 1, and is not cut
            is_cut = equal(whole[place], whole[row_sizes[0]])
            sizes[names[place]] = self.kept(self.load(select(is_cut, self.row_count, whole[place])))
            skipped[names[place]] = self.kept(self.load(select(is_cut, self.first_row, 0)))
        self._add_function("sizes")
        self._known = set(sizes.values())

        def part(address: Expr, ty: Any) -> Tensor:
            dtype, shape = str(ty.dtype.dtype), list(map(as_expr, known_shape(ty) or ()))
            if not skipped.keys().isdisjoint(symbols_in(shape)):
                address += byte_count([substitute(size, sizes | skipped) for size in shape], dtype)
            return Tensor(address, [plain(substitute(size, sizes)) for size in shape], dtype)

        results = list(function.body.body.ty.fields)
        tensors = list(map(part, addresses, [*(x.ty for x in list(function.params)[1:]), *results]))
        return Shape(sizes.values()), tensors[: -len(results)], tensors[-len(results) :]

    def copy(self, source: Tensor, target: Tensor) -> None:
        size = byte_count(target.sizes, target.dtype)
        self.c.invoke("memcpy", *map(self.load, (target.address, source.address, size)))

    def make_room(self, slot: int, sizes: list[Dim], dtype: str, is_result: bool) -> None:
        if not self._known.issuperset(symbols_in(sizes)):
            raise NeedsTheVm("a size is found out inside a block of rows")
        key = tvm_ffi.StructuralKey([*sizes, dtype])
        self._tenants.setdefault(slot, {})[key] = sizes, dtype

    def finish(self) -> str:
        """Adds the function that lays out a block and takes its steps, and gives its name."""
        body, c = self._add_function("steps"), self.c
        c.pass_on_error(c.invoke(f"{self.name}.sizes", FRAME, WEIGHTS, result="int32"))
        starts, total, fits = {}, const(0), const(True, "bool")
        for slot, tenants in self._tenants.items():
            largest = const(0)
            for sizes, dtype in tenants.values():
                needed = self.needed_bytes(sizes, dtype)
                largest, fits = c.let(maximum(largest, needed)), c.let(all_of(fits, needed >= 0))
            starts[slot], total = total, c.let(total + (largest + _LINE - 1) // _LINE * _LINE)
        c.require(fits, OUT_OF_MEMORY)
        c.require_memory(total)
        memory = c.allocate(total)
        with c.unless(c.word(memory)):
            c.throw()
        for slot, start in starts.items():
            At(c, Slot, self.memory.address_of(slot)).address = c.word(memory) + start
        status = c.invoke(body, FRAME, WEIGHTS, result="int32")
        c.free(memory)
        c.pass_on_error(status)
        return self._add_function("block")

    def _add_function(self, role: str) -> str:
        """Makes a function of the steps so far, and gives its name."""
        name = f"{self.name}.{role}"
        self.functions[name] = Function(name, [FRAME, WEIGHTS], self.c.finish(), self.c)
        self.c = Code()
        return name


def _share_function(inner: BlockSteps, block: str, architecture: str) -> Function:
    """The function that runs the rows from `first` to `end` in blocks of `height`, and at least one
    block."""
    c, parameters = Code(), list(map(symbol, ("passed", "weights", "first", "end", "height")))
    passed, weights, first, end, height = parameters
    slot_words = inner.memory.slot_count * sizeof(Slot) // 8
    frame = At(c, Word, c.unset(slot_words + inner.frame.word_count).pointer + 8 * slot_words)
    c.invoke("memcpy", frame.pointer + 16, passed, 8 * len(inner.passed))
    frame[0] = first
    with c.repeat():
        frame[1] = minimum(height, end - frame[0])
        c.pass_on_error(c.invoke(block, frame, weights, result="int32"))
        frame[0] += height
        with c.if_(frame[0] >= end):
            c.leave_loop()
    return Function(f"{inner.name}.share", parameters, flushing(c.finish(), architecture), c)


def _power_of_two_below(count: Expr) -> Expr:
    return const(1) << (bit_length(count) - 1)


def _driver_function(inner: BlockSteps, share: str, is_serial: bool) -> Function:
    """The function that shares out the rows. The blocks differ with their number, and the results
    do not."""
    c = Code()
    parameters = list(map(symbol, ("passed", "weights", "rows", "cycles", "row_bytes")))
    passed, weights, rows, cycles, row_bytes = parameters
    fitting = c.let(clamp(_BLOCK_BYTES // maximum(row_bytes, 1), 1, _MOST_BLOCK_ROWS))
    whole_tiles = c.let(maximum(fitting // _TILE_ROWS, 1) * _TILE_ROWS)
    height = c.let(select(fitting * 2 < _TILE_ROWS, fitting, whole_tiles))
    height = c.let(select(equal(row_bytes, 0), maximum(rows, 1), height))
    name = f"{inner.name}.driver"
    if is_serial:
        c.pass_on_error(c.invoke(share, passed, weights, 0, rows, height, result="int32"))
        return Function(name, parameters, c.finish(), c)
    work = c.let(minimum(rows, _MOST_CYCLES) * clamp(cycles, 0, _MOST_CYCLES))
    wanted = maximum(maximum(rows // _LEAST_ROWS, work // _AMPLE_CYCLES), 2)
    most = minimum(minimum(work // _LEAST_CYCLES, rows), CHUNKS)
    shares = c.let(_power_of_two_below(c.let(minimum(wanted, most))))
    has_failed = c.new(Word)
    with c.if_(shares > 1):
        unit = c.let(select(rows >= 2 * _TILE_ROWS * shares, _TILE_ROWS, 1))
        units = c.let((rows + unit - 1) // unit)
        with c.loop(0, shares, tirx.ForKind.PARALLEL) as number:
            first, end = (minimum(units * n // shares * unit, rows) for n in (number, number + 1))
            with c.if_(c.invoke(share, passed, weights, first, end, height, result="int32")):
                c.atomic_write(has_failed, 1)
    # A worker cannot raise. Going through all the rows again also finds the first that fails.
    with c.if_(any_of(shares < 2, c.is_set(has_failed[0]))):
        c.pass_on_error(c.invoke(share, passed, weights, 0, rows, height, result="int32"))
    return Function(name, parameters, c.finish(), c)


def call_in_blocks(
    steps: Steps,
    inner: BlockSteps,
    block: str,
    passed: Sequence[Dim],
    costs: Sequence[Dim],
    architecture: str,
) -> None:
    """Adds the step that runs `block`. `costs` is the rows, and the cycles and bytes of one."""
    share = _share_function(inner, block, architecture)
    driver = _driver_function(inner, share.name, steps.is_serial)
    steps.functions.update({**inner.functions, share.name: share, driver.name: driver})
    table = At(steps.c, Word, steps.frame.reserve(len(passed)))
    for place, value in enumerate(passed):
        table[place] = steps.load(value)
    status = steps.c.invoke(driver.name, table, WEIGHTS, *map(steps.load, costs), result="int32")
    steps.c.pass_on_error(status)
