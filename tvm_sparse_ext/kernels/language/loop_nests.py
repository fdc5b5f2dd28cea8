"""Writes the stages of a TE kernel again, on the primitives."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from ...errors import OUT_OF_MEMORY
from ...ir.functions import SCHEDULED, kernel_with_body
from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    as_expr,
    contains,
    dtype_of,
    is_float,
    loads_in,
    minimum,
    nodes_in,
    product,
    same,
    static,
    substitute,
    symbol,
    symbols_in,
)
from ...ir.workarounds import is_rounded_product
from ...limits import DEFAULT_MEMORY_LIMIT
from .cpu import Cpu
from .cpu_loops import vector_pieces
from .gpu import Gpu
from .gpu_threads import WARP, Block
from .long_sums import LANES
from .memory import fits_in
from .primitives import Primitives
from .stage import primitives_for_target
from .stage_reader import Stage, combiner_of, read_stages
from .vector_math import VECTOR_FORMS, to_bfloat16

_TILE, _MANY_CALLS = 256, 8
_VECTOR_ROWS, _SHORTEST_VECTOR = range(3, 65), 8
_REORDERED = "float32", "float64"  # reductions that no compiler may reorder for us
_CANCELLING = (tirx.Sub, tirx.EQ, tirx.LE, tirx.GE)


def reschedule(function: tirx.PrimFunc, memory_limit: int = DEFAULT_MEMORY_LIMIT) -> tirx.PrimFunc:
    """The kernel, written again for the current target. One that is written by hand, or scheduled
    already, stays as it is."""
    stages = read_stages(function)
    if stages is None:
        return function
    k = primitives_for_target()
    _Writer(k, stages, set(function.params)).write(memory_limit)
    return kernel_with_body(function, k.finish()).with_attr(SCHEDULED, True)


def _calls(value: Expr) -> list[str]:
    """The names of the functions that a value calls, less the marker of a rounded product."""
    calls = (call for call in nodes_in(value, tvm.ir.Call) if not is_rounded_product(call))
    return [call.op.name.rpartition(".")[2] for call in calls]


class _Lane(NamedTuple):
    """A variable that stands for each of the `width` places of a vector."""

    index: Expr
    width: int


class _Writer:
    def __init__(self, k: Primitives, stages: list[Stage], parameters: set[Buffer]) -> None:
        self.k, self.stages, self.parameters = k, stages, parameters
        self.inlined: dict[Buffer, Stage] = {}
        self.storage: dict[Buffer, Buffer] = {}
        self._inputs = {stage: {x.source for x in loads_in(stage.value)} for stage in stages}
        #: For each inlined stage, the stored stages that it is computed in.
        self._hosts: dict[Stage, set[Stage]] = {}
        for stage in reversed(stages):
            if stage.output not in parameters and not stage.steps:
                self._inline_if_cheap(stage)
        self._costs: dict[Stage, int] = {}
        for stage in stages:
            inlined = (self.inlined[x] for x in self._inputs[stage] if x in self.inlined)
            own = 1 + 2 * len(_calls(stage.value))
            self._costs[stage] = min(own + sum(self._costs[s] - 1 for s in inlined), 16)

    def _inline_if_cheap(self, stage: Stage) -> None:
        readers = [s for s in self.stages if s is not stage and stage.output in self._inputs[s]]
        # Inlined values are computed ahead of their reader, and a guarded read may be out of range.
        if any("if_then_else" in _calls(reader.value) for reader in readers):
            return
        # A row that may be broadcast at run time is read an element at a time. That must not keep
        # a long formula from vectorising.
        is_stretched = any(
            contains(x.indices[-1], tirx.Min) for x in loads_in(stage.value) if x.indices
        )
        if is_stretched and any(len(_calls(reader.value)) >= _MANY_CALLS for reader in readers):
            return
        hosts = {host for reader in readers for host in self._hosts.get(reader, [reader])}
        computed_once = len(hosts) == 1 and all(same(host.size, stage.size) for host in hosts)
        if computed_once or not _calls(stage.value):
            self.inlined[stage.output], self._hosts[stage] = stage, hosts

    def _cost(self, stage: Stage) -> int:
        """The work for one element of the stage, in element copies, roughly."""
        return self._costs[stage]

    def write(self, memory_limit: int) -> None:
        for stage in self.stages:
            output = stage.output
            if output in self.inlined:
                continue
            if output not in self.parameters:
                self.k.require(
                    fits_in(output.shape, str(output.dtype), memory_limit), OUT_OF_MEMORY
                )
                output = self.k.scratch(output.shape, str(output.dtype))
            self.storage[stage.output] = output
            if stage.steps:
                self._reduce(stage)
            else:
                self._map(stage)

    def _keep(self, value: Expr, lane: _Lane | None) -> Expr:
        """Computes a value now, and gives what stands for it."""
        dtype = dtype_of(value)
        # TVM fails on local arrays of these two types.
        if dtype == "bool":
            return self._keep(value.astype("int32"), lane) > 0
        if dtype == "bfloat16":
            exact = self._keep(value.astype("float32"), lane)
            return self._keep(to_bfloat16(exact), lane).astype(dtype)
        if lane is not None and lane.index in set(symbols_in([value])):
            vector = self.k.local([lane.width], dtype)
            self._store_lanes(vector, [lane.index], value, lane)
            return vector[lane.index]
        # Not a `let`: TVM would expand each into all before it, and fails on one of a float.
        return self.k.cell(value).peek()

    def _store_lanes(self, output: Buffer, index: Sequence[Dim], value: Expr, lane: _Lane) -> None:
        # A loop for each statement, since TVM cannot vectorise one that names a value.
        with self.k.lanes(lane.width) as own:
            *places, value = substitute([*map(as_expr, index), value], {lane.index: own})
            self.k.store(output, places, value)

    def _evaluate(
        self,
        stage: Stage,
        index: Sequence[Dim],
        total: Expr = None,
        lane: _Lane | None = None,
        known: list[tuple[Expr, Expr]] | None = None,
    ) -> Expr:
        """The stage's value at `index`, for its axes and then its steps. `total` stands for its
        own output in a reduction."""
        known = [] if known is None else known

        def once(source: Expr, compute: Callable[[], Expr]) -> Expr:
            kept = next((v for s, v in known if tvm_ffi.structural_equal(s, source)), None)
            if kept is None:
                kept = keep(compute())
                known.append((source, kept))
            return kept

        def load(read: Expr) -> Expr:
            if read.source.same_as(stage.output):
                return total
            if (producer := self.inlined.get(read.source)) is not None:
                return once(read, lambda: self._evaluate(producer, read.indices, None, lane, known))
            stored = tirx.BufferLoad(self.storage.get(read.source, read.source), list(read.indices))
            # TVM would turn a `Select` of loads into a branch.
            return once(read, lambda: stored) if selects and not guarded else stored

        def call(made: Expr) -> Expr:
            if is_rounded_product(made) and isinstance(self.k, Cpu):
                return once(made, lambda: made)  # TVM cannot vectorise a statement that has it
            form = VECTOR_FORMS.get(made.op.name.rpartition(".")[2])
            if form is None or dtype_of(made) != "float32":
                return made
            return form(*made.args) if guarded else once(made, lambda: form(keep(*made.args), keep))

        def apart(pair: Expr) -> Expr:
            # TVM takes `x - x` for 0 and `x == x` for true, which they are not for NaN.
            twice = is_float(dtype_of(pair.a)) and tvm_ffi.structural_equal(pair.a, pair.b)
            return type(pair)(pair.a, keep(pair.b)) if twice and not guarded else pair

        keep = functools.partial(self._keep, lane=lane)
        guarded = "if_then_else" in _calls(stage.value)
        selects = contains(stage.value, tirx.Select)
        places = zip([*stage.axes, *stage.steps], index, strict=True)
        located = substitute(stage.value, {x: as_expr(i).astype(dtype_of(x)) for x, i in places})
        rewrites = [(tvm.ir.TensorLoad, load), (tvm.ir.Call, call)]
        return tvm_ffi.structural_map(
            located, [*rewrites, *((kind, apart) for kind in _CANCELLING)]
        )

    def _has_vectors(self, stage: Stage) -> bool:
        """Whether to write vectors, and not leave that to LLVM. It unrolls a short row of static
        length and then gathers columns, and it may not reorder a floating-point reduction."""
        return isinstance(self.k, Cpu) and str(stage.output.dtype) in _REORDERED

    def _row_pieces(self, stage: Stage) -> list[tuple[int, _Lane]]:
        """The starts and the lanes of vectors that cover a row, if the stage suits them."""
        width = (static(stage.output.shape[-1]) or 0) if stage.axes else 0
        if not self._has_vectors(stage) or width not in _VECTOR_ROWS:
            return []
        if width < _SHORTEST_VECTOR:  # LLVM widens this one
            return [(0, _Lane(symbol("lane"), width))]
        return [(start, _Lane(symbol("lane"), int(size))) for start, size in vector_pieces(width)]

    def _map(self, stage: Stage) -> None:
        output, shape = self.storage[stage.output], stage.output.shape
        pieces = self._row_pieces(stage)

        def element(*index: Expr) -> None:
            self.k.store(output, index, self._evaluate(stage, index))

        def row(*outer: Expr) -> None:
            for start, lane in pieces:
                index = [*outer, start + lane.index]
                self._store_lanes(output, index, self._evaluate(stage, index, lane=lane), lane)

        if pieces:
            self.k.map(shape[:-1], row, self._cost(stage) * shape[-1])
        else:
            self.k.map(shape, element, self._cost(stage))

    def _reduce(self, stage: Stage) -> None:
        k, shape = self.k, list(stage.output.shape)
        cost = product(stage.steps.values()) * self._cost(stage)
        last_step, length = list(stage.steps.items())[-1]
        along_rows = self._is_contiguous(stage, last_step)
        is_long = (static(length) or LANES) >= _SHORTEST_VECTOR // 2
        if along_rows and is_long and self._has_vectors(stage) and combiner_of(stage):
            k.map(shape, functools.partial(self._reduce_in_lanes, stage), cost)
        elif isinstance(k, Gpu) and along_rows and self._suits_warps(stage, length):
            k.map_warps(shape, functools.partial(self._reduce_in_warp, k, stage))
        elif not along_rows and self._row_pieces(stage):
            k.map(shape[:-1], functools.partial(self._reduce_rows, stage), cost * shape[-1])
        elif isinstance(k, Cpu) and not along_rows and shape and (static(shape[-1]) or LANES) >= 4:
            tiles = [*shape[:-1], (shape[-1] + _TILE - 1) // _TILE]
            k.map(
                tiles, functools.partial(self._reduce_tile, stage), cost * minimum(shape[-1], _TILE)
            )
        else:
            k.map(shape, functools.partial(self._reduce_element, stage), cost)

    @contextmanager
    def _loops(self, extents: Iterable[Dim]) -> Iterator[list[Expr]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self.k.loop(0, extent)) for extent in extents]

    def _reduce_element(self, stage: Stage, *index: Expr) -> None:
        total = self.k.cell(stage.initial)
        with self._loops(stage.steps.values()) as steps:
            total.set(self._evaluate(stage, [*index, *steps], total.get()))
        self.k.store(self.storage[stage.output], index, total.get())

    def _suits_warps(self, stage: Stage, length: Dim) -> bool:
        is_long = static(length) is None or int(length) >= WARP
        return is_long and str(stage.output.dtype) in _REORDERED and bool(combiner_of(stage))

    def _reduce_in_warp(self, k: Gpu, stage: Stage, block: Block, *index: Expr) -> None:
        combine, (*outer, length) = combiner_of(stage), stage.steps.values()
        assert combine is not None
        total = k.cell(stage.initial)
        with self._loops(outer) as steps, k.strided(block.lane, length, WARP) as step:
            total.set(self._evaluate(stage, [*index, *steps, step], total.get()))
        whole = block.reduce_warp(total.get(), combine)
        with k.if_(block.lane < 1):
            k.store(self.storage[stage.output], index, whole)

    def _accumulator(self, stage: Stage, lane: _Lane) -> Buffer:
        totals = self.k.local([lane.width], dtype_of(stage.initial))
        self._store_lanes(totals, [lane.index], stage.initial, lane)
        return totals

    def _accumulate(self, stage: Stage, totals: Buffer, index: Sequence[Dim], lane: _Lane) -> None:
        value = self._evaluate(stage, index, totals[lane.index], lane)
        self._store_lanes(totals, [lane.index], value, lane)

    def _reduce_in_lanes(self, stage: Stage, *index: Expr) -> None:
        """Reduces to one element, through partial results side by side."""
        k, combine, (*outer, length) = self.k, combiner_of(stage), stage.steps.values()
        assert combine is not None
        width = min(LANES, 1 << (static(length) or LANES).bit_length() - 1)
        lane = _Lane(symbol("lane"), width)
        totals, rest = self._accumulator(stage, lane), k.cell(stage.initial)
        # What is left of a single static row goes into the partial results as those narrow.
        left = 0 if outer or static(length) is None else int(length) % width
        with self._loops(outer) as steps:
            with k.loop(0, length // width) as group:
                self._accumulate(stage, totals, [*index, *steps, group * width + lane.index], lane)
            with k.loop(length // width * width, length - left + left % 2) as step:
                last = step + left - left % 2
                rest.set(self._evaluate(stage, [*index, *steps, last], rest.get()))
        done = length // width * width
        while lane.width > 1:
            lane = _Lane(lane.index, lane.width // 2)
            folded = combine(totals[lane.index], totals[lane.index + lane.width])
            totals = self._keep(folded, lane).source
            if lane.width > 1 and left & lane.width:
                self._accumulate(stage, totals, [*index, done + lane.index], lane)
                done += lane.width
        k.store(self.storage[stage.output], index, combine(rest.get(), self._keep(totals[0], None)))

    def _reduce_rows(self, stage: Stage, *outer: Expr) -> None:
        """Reduces to a short row of elements, in vectors."""
        pieces = [
            (start, lane, self._accumulator(stage, lane)) for start, lane in self._row_pieces(stage)
        ]
        with self._loops(stage.steps.values()) as steps:
            for start, lane, totals in pieces:
                self._accumulate(stage, totals, [*outer, start + lane.index, *steps], lane)
        for start, lane, totals in pieces:
            index = [*outer, start + lane.index]
            self._store_lanes(self.storage[stage.output], index, totals[lane.index], lane)

    def _reduce_tile(self, stage: Stage, *index: Expr) -> None:
        """Reduces to a stretch of a row of any length."""
        k, outer, first = self.k, index[:-1], index[-1] * _TILE
        count = minimum(stage.output.shape[-1] - first, _TILE)
        totals = k.local([_TILE], dtype_of(stage.initial))
        with k.loop(0, count) as c:
            k.store(totals, c, stage.initial)
        with self._loops(stage.steps.values()) as steps, k.loop(0, count) as c:
            k.store(totals, c, self._evaluate(stage, [*outer, first + c, *steps], k.let(totals[c])))
        with k.loop(0, count) as c:
            k.store(self.storage[stage.output], [*outer, first + c], totals[c])

    def _is_contiguous(self, stage: Stage, step: Expr) -> bool:
        """Whether the reduction runs along the last axis of all that it reads along."""
        reads = [x for x in loads_in(stage.value) if step in set(symbols_in(x.indices))]
        return all(step in set(symbols_in(x.indices[-1:])) for x in reads)
