"""Reads the loop nests of a TE kernel, and writes them again on the primitives."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..errors import OUT_OF_MEMORY
from ..limits import DEFAULT_MEMORY_LIMIT
from ..tir_utils import (
    SCHEDULED,
    Buffer,
    Dim,
    Expr,
    as_expr,
    dtype_of,
    is_float,
    kernel_with_body,
    loads_in,
    minimum,
    product,
    same,
    same_shape,
    static,
    substitute,
    symbols_in,
)
from . import scalar
from .cpu import Cpu
from .memory import fits_in
from .primitives import Primitives
from .stage import primitives_for_target

_LANES = 16  # partial results that a long reduction keeps side by side
_TILE = 256
_REDUCTION_AXIS = 2


@dataclass(eq=False)
class _Stage:
    """`output[axes] = value`, or with `steps` a reduction whose value reads `output[axes]`."""

    output: Buffer
    axes: list[Expr]
    value: Expr
    steps: dict[Expr, Dim]
    initial: Expr | None

    @property
    def size(self) -> Dim:
        return product([*self.output.shape, *self.steps.values()])


def _read_stage(statement: tirx.Stmt) -> _Stage | None:
    while isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.SERIAL:
        statement = statement.body
    if not isinstance(statement, s_tir.SBlockRealize) or static(statement.predicate) != 1:
        return None
    block, store = statement.block, statement.block.body
    if not isinstance(store, tirx.BufferStore) or any(
        static(v.dom.min) != 0 for v in block.iter_vars
    ):
        return None
    spatial = {v.var: v.dom.extent for v in block.iter_vars if v.iter_type != _REDUCTION_AXIS}
    steps = {v.var: v.dom.extent for v in block.iter_vars if v.iter_type == _REDUCTION_AXIS}
    axes = [i if isinstance(i, tirx.Var) else tirx.Var("unit", "int64") for i in store.indices]
    if not same_shape([spatial.get(axis, 1) for axis in axes], store.buffer.shape):
        return None
    if bool(steps) != isinstance(block.init, tirx.BufferStore):
        return None
    unused = {v: tirx.const(0, dtype_of(v)) for v in spatial if v not in set(axes)}
    return _Stage(
        store.buffer,
        axes,
        substitute(store.value, unused),
        steps,
        block.init.value if steps else None,
    )


def reschedule(function: tirx.PrimFunc, memory_limit: int = DEFAULT_MEMORY_LIMIT) -> tirx.PrimFunc:
    """Leaves a kernel that is written by hand, or scheduled already, as it is."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    root = function.body.block
    whole = (
        [function.body] if isinstance(root.body, tirx.BufferStore) else tirx.stmt_list(root.body)
    )
    stages = [stage for statement in whole if (stage := _read_stage(statement))]
    if len(stages) < len(whole) or len({stage.output for stage in stages}) < len(stages):
        return function
    k = primitives_for_target()
    _Writer(k, stages, set(function.params)).write(memory_limit)
    return kernel_with_body(function, k.finish()).with_attr(SCHEDULED, True)


def _calls(value: Expr) -> list[str]:
    names: list[str] = []
    tvm_ffi.structural_walk(
        value, (tvm.ir.Call, lambda call: names.append(call.op.name.rpartition(".")[2]))
    )
    return names


class _Writer:
    def __init__(self, k: Primitives, stages: list[_Stage], parameters: set[Buffer]) -> None:
        self.k, self.stages, self.parameters = k, stages, parameters
        self.inlined: dict[Buffer, _Stage] = {}
        self.storage: dict[Buffer, Buffer] = {}
        for stage in reversed(stages):
            if (
                stage.output not in parameters
                and not stage.steps
                and self._is_cheap_to_inline(stage)
            ):
                self.inlined[stage.output] = stage

    def _final_readers(self, stage: _Stage) -> list[tuple[_Stage, _Stage]]:
        """Each stage that reads this one, with the stored stage that it is computed in."""
        readers = [
            s
            for s in self.stages
            if s is not stage and any(x.source.same_as(stage.output) for x in loads_in(s.value))
        ]
        return [
            (reader, final)
            for reader in readers
            for final in (
                {f for _, f in self._final_readers(reader)}
                if reader.output in self.inlined
                else [reader]
            )
        ]

    def _is_cheap_to_inline(self, stage: _Stage) -> bool:
        readers = self._final_readers(stage)
        # Inlined values are computed ahead of their reader, and a guarded read may be out of range.
        if any("if_then_else" in _calls(reader.value) for reader, _ in readers):
            return False
        finals = {final for _, final in readers}
        computed_once = len(finals) == 1 and same(finals.pop().size, stage.size)
        return computed_once or not _calls(stage.value)

    def _cost(self, stage: _Stage) -> int:
        """In element copies, roughly."""
        inputs = {load.source for load in loads_in(stage.value)}
        own = 1 + 2 * len(_calls(stage.value))
        return min(
            own + sum(self._cost(self.inlined[x]) - 1 for x in inputs if x in self.inlined), 16
        )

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
            (self._reduce if stage.steps else self._map)(stage)

    def _evaluate(
        self,
        stage: _Stage,
        values: dict[Expr, Expr],
        known: list[tuple[Expr, Expr]],
        total: Expr = None,
    ) -> Expr:
        """The stage's value at `values`. `total` stands for its own output in a reduction."""

        def load(read: Expr) -> Expr:
            if read.source.same_as(stage.output):
                return total
            producer = self.inlined.get(read.source)
            if producer is None:
                return tirx.BufferLoad(
                    self.storage.get(read.source, read.source), list(read.indices)
                )
            earlier = next((v for r, v in known if tvm_ffi.structural_equal(r, read)), None)
            if earlier is None:
                index = dict(zip(producer.axes, read.indices, strict=True))
                value = self._evaluate(producer, index, known)
                # TVM's integer analysis follows a `let` into floats, and fails there.
                earlier = (
                    self.k.cell(value).get() if is_float(dtype_of(value)) else self.k.let(value)
                )
                known.append((read, earlier))
            return earlier

        def call(made: Expr) -> Expr:
            form = scalar.VECTOR_FORMS.get(made.op.name.rpartition(".")[2])
            if form is None or dtype_of(made) != "float32":
                return made
            return form(made.args[0] if guarded else self.k.let(made.args[0]))

        guarded = "if_then_else" in _calls(stage.value)
        typed = {
            variable: as_expr(value).astype(dtype_of(variable))
            for variable, value in values.items()
        }
        located = substitute(stage.value, typed)
        return tvm_ffi.structural_map(located, [(tvm.ir.TensorLoad, load), (tvm.ir.Call, call)])

    def _map(self, stage: _Stage) -> None:
        def body(*index: Expr) -> None:
            value = self._evaluate(stage, dict(zip(stage.axes, index, strict=True)), [])
            self.k.store(self.storage[stage.output], index, value)

        self.k.map(stage.output.shape, body, self._cost(stage))

    def _reduce(self, stage: _Stage) -> None:
        k, shape = self.k, list(stage.output.shape)
        cost = product(stage.steps.values()) * self._cost(stage)
        last_step, length = list(stage.steps.items())[-1]
        along_rows = self._is_contiguous(stage, last_step)

        def fold(index: Sequence[Expr], steps: Sequence[Expr], total: Expr) -> Expr:
            values = dict(zip([*stage.axes, *stage.steps], [*index, *steps], strict=True))
            return self._evaluate(stage, values, [], total)

        def each_step(extents: Sequence[Dim], body: Callable[[list[Expr]], None]) -> None:
            with ExitStack() as loops:
                body([loops.enter_context(k.loop(0, extent)) for extent in extents])

        def one_by_one(*index: Expr) -> None:
            total = k.cell(stage.initial)
            each_step(list(stage.steps.values()), lambda s: total.set(fold(index, s, total.get())))
            k.store(self.storage[stage.output], index, total.get())

        def in_lanes(*index: Expr) -> None:
            # LLVM may not reorder a floating-point reduction itself.
            lanes, total = k.local([_LANES], dtype_of(stage.initial)), k.cell(stage.initial)
            with k.loop(0, _LANES) as lane:
                k.store(lanes, lane, stage.initial)

            def row(outer: list[Expr]) -> None:
                with k.loop(0, length // _LANES) as group, k.loop(0, _LANES) as lane:
                    k.store(
                        lanes,
                        lane,
                        fold(index, [*outer, group * _LANES + lane], k.let(lanes[lane])),
                    )
                with k.loop(length // _LANES * _LANES, length) as step:
                    total.set(fold(index, [*outer, step], total.get()))

            each_step(list(stage.steps.values())[:-1], row)
            with k.loop(0, _LANES) as lane:
                assert combine is not None
                total.set(combine(total.get(), k.let(lanes[lane])))
            k.store(self.storage[stage.output], index, total.get())

        def in_tiles(*index: Expr) -> None:
            first = index[-1] * _TILE
            count = minimum(shape[-1] - first, _TILE)
            totals = k.local([_TILE], dtype_of(stage.initial))

            def row(steps: list[Expr]) -> None:
                with k.loop(0, count) as c:
                    k.store(totals, c, fold([*index[:-1], first + c], steps, k.let(totals[c])))

            with k.loop(0, count) as c:
                k.store(totals, c, stage.initial)
            each_step(list(stage.steps.values()), row)
            with k.loop(0, count) as c:
                k.store(self.storage[stage.output], [*index[:-1], first + c], totals[c])

        combine = _combiner(stage)
        if not isinstance(k, Cpu):
            k.map(shape, one_by_one, cost)
        elif along_rows and combine and (static(length) or 4 * _LANES) >= 4 * _LANES:
            k.map(shape, in_lanes, cost)
        elif not along_rows and shape and (static(shape[-1]) or _LANES) >= 4:
            tiles = (shape[-1] + _TILE - 1) // _TILE
            k.map([*shape[:-1], tiles], in_tiles, cost * minimum(shape[-1], _TILE))
        else:
            k.map(shape, one_by_one, cost)

    def _is_contiguous(self, stage: _Stage, step: Expr) -> bool:
        """Whether the reduction runs along the last axis of all that it reads along."""
        reads = [x for x in loads_in(stage.value) if step in set(symbols_in(x.indices))]
        return all(step in set(symbols_in(x.indices[-1:])) for x in reads)


def _combiner(stage: _Stage) -> Callable[[Expr, Expr], Expr] | None:
    """How two partial results combine, if the stage is `total = f(total, term)`."""
    reads = [x for x in loads_in(stage.value) if not x.source.same_as(stage.output)]
    if isinstance(stage.value, tirx.Add | tirx.Mul | tirx.Max | tirx.Min):
        first = stage.value.a
        is_total = isinstance(first, tvm.ir.TensorLoad) and first.source.same_as(stage.output)
        return type(stage.value) if is_total else None
    if not all(tvm_ffi.structural_equal(x, reads[0]) for x in reads):
        return None

    def combine(total: Expr, term: Expr) -> Expr:
        def load(read: Expr) -> Expr:
            return total if read.source.same_as(stage.output) else term

        return tvm_ffi.structural_map(stage.value, (tvm.ir.TensorLoad, load))

    return combine if reads and dtype_of(reads[0]) == dtype_of(stage.value) else None
