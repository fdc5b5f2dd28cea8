"""Loops, and how they read and write their lists.

A native program runs these itself, in constant stack and in place. The legalizations serve the VM.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from ..ir.relax_workarounds import emitted, erased
from ..ir.scalars import Dim, Expr, dtype_of, same_shape, symbol
from ..ir.values import fields, shape_expr, tensor_type
from ..kernels.dense import indexing as kernels
from ..limits import MOST_STEPS
from .definition import Operator
from .kernel_calls import call_kernel
from .operands import expect, tensor_shape

LOOP = Operator("loop", "step: Any, goes_on: Tensor, *operands: Any")
#: `data[index]`. Only `ViewRows` makes it, of a tensor that outlives the result.
ROW = Operator("row", "data: Tensor, index: Scalar")
WRITE_ROWS = Operator("write_rows", "data: Tensor, rows: Scalar, begin: Scalar, *part: Tensor")


@LOOP.builder
def loop(step: Expr, goes_on: Expr, *operands: Expr) -> relax.Call:
    """Calls the function `step` for as long as the bool scalar `goes_on` is true.

    `step(*operands, [round])` gives the next `goes_on`, and new values for the last operands. The
    result is what it gave last, and then the number of rounds as a shape.
    """
    return LOOP(step, goes_on, *operands)


@LOOP.relation
def _loop_type(step: Expr, goes_on: Expr, *operands: Expr) -> list[Any]:
    tensor_shape(goes_on, "goes_on", [0], ["bool"])
    expect(len(step.ty.params) == len(operands) + 1, "step must take the operands and the round")
    return [*map(erased, step.ty.ret.fields), relax.ShapeType(ndim=1)]


@LOOP.legalization
def _legalize_loop(bb: relax.BlockBuilder, step: Expr, goes_on: Expr, *operands: Expr) -> Expr:
    first = len(operands) + 1 - len(step.ty.ret.fields)
    fixed, state = operands[:first], [goes_on, *operands[first:], shape_expr([0])]
    driver = _add_driver(bb, step, fixed, state)
    return driver(shape_expr([MOST_STEPS.bit_length()]), *fixed, *state)


def _add_driver(
    bb: relax.BlockBuilder, step: Expr, operands: Sequence[Expr], initial: Sequence[Expr]
) -> Expr:
    """A function that takes one round and then calls itself twice, one level lower. The VM has no
    tail calls, and this way its stack grows with the logarithm of the rounds."""
    level, done = symbol("level"), symbol("done")
    fixed = [relax.Var("fixed", erased(x.ty)) for x in operands]
    state = [relax.Var("state", erased(x.ty)) for x in initial[:-1]]
    state.append(relax.Var("done", relax.ShapeType([done])))
    parameters = [relax.Var("level", relax.ShapeType([level])), *fixed, *state]
    result, own = erased(tvm.ir.TupleType([x.ty for x in state])), relax.BlockBuilder()

    def stay() -> Expr:
        return emitted(own, lambda: relax.Tuple(state))

    def go_on() -> Expr:
        values = [*fields(own, own.emit(step(*fixed, *state[1:]))), shape_expr([done + 1])]

        def twice() -> Expr:
            later = values
            for _ in range(2):
                later = fields(own, own.emit(driver(shape_expr([level - 1]), *fixed, *later)))
            return relax.Tuple(later)

        return relax.If(level > 0, emitted(own, twice), emitted(own, lambda: relax.Tuple(values)))

    # First without its body, which needs a typed name to call.
    stub = relax.Function(parameters, stay(), result).with_attr("step", step.name_hint)
    driver = bb.add_func(stub, f"{step.name_hint}_driver")
    body = emitted(own, lambda: relax.If(state[0], emitted(own, go_on), stay()))
    bb.update_func(driver, relax.Function(parameters, body, result))
    return driver


@WRITE_ROWS.builder
def write_rows(data: Expr, rows: Dim, begin: Dim, *part: Expr) -> relax.Call:
    """`data` with the rows of `part`, if there is one, from `begin` on, and zeros in any gap.

    `rows` must be the larger of the length of `data` and the end of the part.
    """
    return WRITE_ROWS(data, rows, begin, *part)


@WRITE_ROWS.relation
def _written_type(data: Expr, rows: Expr, _begin: Expr, *part: Expr) -> Any:
    row = tensor_shape(data, "data")[1:]
    for own in part:
        shape = tensor_shape(own, "part", [len(row) + 1], [dtype_of(data)])
        expect(same_shape(shape[1:], row), "the rows must have one shape")
    return tensor_type([rows, *row], dtype_of(data))


WRITE_ROWS.is_kernel(kernels.write_rows)


@ROW.relation
def _row_type(data: Expr, _index: Expr) -> Any:
    return tensor_type([1, *tensor_shape(data, "data")[1:]], dtype_of(data))


@ROW.legalization
def _legalize_row(bb: relax.BlockBuilder, data: Expr, index: Expr) -> Expr:
    return call_kernel(bb, kernels.copy_row, data, index)
