"""Lets a loop read the steps of a sequence where they lie."""

from typing import Any

import tvm
from tvm import relax

from ..ir.bindings import CALLBACK
from ..ir.scalars import Expr, same_shape
from ..ir.values import attributes_of, shape_of
from ..op.indexing import WINDOW
from ..op.loops import ROW
from .rewriting import Block, rewrite_blocks


def ViewRows() -> tvm.transform.Pass:
    """Makes a loop's read of one step a view, which a native program does not copy. A variable of
    the loop is left alone, since a view would keep it from being written in place.

    Before::

        # in the body of a loop
        x = window(xs, [i, 0, 0], [1, batch, width])

    After::

        x = row(xs, i)
    """

    def transform(function: relax.Function, _mod: tvm.IRModule, _context: Any) -> relax.Function:
        if CALLBACK not in function.attrs:
            return function

        def view(block: Block, value: Expr) -> Expr | None:
            found = fixed_row(block, value, function)
            return None if found is None else ROW(*found)

        return rewrite_blocks(function, lambda block: block.apply(view))

    return relax.transform.function_pass(transform, opt_level=0, name="ViewRows")


def fixed_parameters(step: relax.Function) -> list[Expr]:
    """The parameters of a loop's body that are the same in every round."""
    return list(step.params)[: -len(step.ret_ty.fields)]


def fixed_row(block: Block, value: Expr, step: relax.Function) -> tuple[Expr, Expr] | None:
    """The fixed parameter and the index, if the value is one whole row of such."""
    if (cut := block.call(value, WINDOW)) is None or set(attributes_of(cut)["strides"]) != {1}:
        return None
    sequence = block.origin(cut.args[0])
    if sequence not in set(fixed_parameters(step)):
        return None
    is_row = same_shape(shape_of(cut), [1, *shape_of(sequence)[1:]])
    return (sequence, cut.args[1].fields[0]) if is_row else None
