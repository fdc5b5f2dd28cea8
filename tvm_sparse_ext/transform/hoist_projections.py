"""Multiplies all the steps of a sequence by a matrix at once, before the loop that reads them."""

import functools
import operator
from typing import Any

import tvm
from tvm import relax

from .. import op
from ..ir.bindings import with_blocks, without_unused_functions
from ..ir.relax_workarounds import add_callback
from ..ir.scalars import Expr, dtype_of, static
from ..ir.values import is_constant, shape_expr, shape_of, tensor_type
from ..op.loops import LOOP, ROW
from . import matching
from .rewriting import Block, rewrite_blocks
from .view_rows import fixed_parameters, fixed_row


def HoistProjections() -> tvm.transform.Pass:
    """Moves the product of each step of a sequence and a constant before the loop. One large
    product is faster than many of a few rows each.

    Before::

        loop(step, xs, h), with step: ... matmul(xs[i], w) ...

    After::

        loop(step, matmul(xs, w), xs, h), with step: ... projected[i] ...
    """

    def transform(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        bb = relax.BlockBuilder(mod)
        done: set[Expr] = set()
        # A function that this replaces has loops of its own, which its copy then has too.
        while pending := sorted(set(_relax_functions(bb.get())) - done, key=lambda x: x.name_hint):
            name = pending[0]
            done.add(name)
            if _has_loop(function := bb.get()[name]):
                rule = functools.partial(_hoist, bb)
                bb.update_func(name, rewrite_blocks(function, operator.methodcaller("apply", rule)))
        if len(bb.get().functions) > len(mod.functions):
            return without_unused_functions(bb.get())
        return mod

    return tvm.transform.module_pass(transform, opt_level=0, name="HoistProjections")


def _relax_functions(mod: tvm.IRModule) -> list[Expr]:
    return [name for name, f in mod.functions_items() if isinstance(f, relax.Function)]


def _has_loop(function: relax.Function) -> bool:
    return any(LOOP.matches(b.value) for block in function.body.blocks for b in block.bindings)


def _hoist(bb: relax.BlockBuilder, block: Block, value: Expr) -> Expr | None:
    if not LOOP.matches(value):
        return None
    name, goes_on, *operands = value.args
    step = bb.get()[name]
    fixed, projections = fixed_parameters(step), _Projections(step)
    step = rewrite_blocks(step, lambda inner: inner.apply(projections.take))
    if not projections.found:
        return None
    added = [
        block.emit(op.matmul(operands[place], weights)) for _, place, weights in projections.found
    ]
    parameters = [*fixed, *(own for own, *_ in projections.found), *list(step.params)[len(fixed) :]]
    step = with_blocks(step, step.body.blocks, parameters).without_attr("global_symbol")
    return op.loop(
        add_callback(bb, step, "step"),
        goes_on,
        *operands[: len(fixed)],
        *added,
        *operands[len(fixed) :],
    )


class _Projections:
    """Finds, in the body of a loop, products of a constant and one step of a fixed parameter."""

    def __init__(self, step: relax.Function) -> None:
        self._step, self._places = step, {x: place for place, x in enumerate(step.params)}
        #: For each: the parameter for all its results, the place of the sequence, and the constant.
        self.found: list[tuple[Expr, int, Expr]] = []

    def take(self, block: Block, value: Expr) -> Expr | None:
        if (call := matching.matmul(block, value)) is None:
            return None
        rows, weights = call.args[0], block.origin(call.args[1])
        while (view := block.call(rows, "reshape")) is not None:
            rows = view.args[0]
        found = fixed_row(block, rows, self._step)
        if found is None or not is_constant(weights) or weights.ty.ndim != 2:
            return None
        (sequence, index), (own_depth, columns) = found, shape_of(weights)
        *lead, depth = shape_of(sequence)
        if not lead or static(depth) != own_depth:
            return None
        projected = relax.Var("projected", tensor_type([*lead, columns], dtype_of(call)))
        self.found.append((projected, self._places[sequence], weights))
        return relax.op.reshape(block.emit(ROW(projected, index)), shape_expr(shape_of(call)))
