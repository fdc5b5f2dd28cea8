"""Cuts the operands of a sum, where nothing reads the sum but in pieces."""

import functools
from collections import Counter

import tvm
from tvm import relax

from .. import op
from ..ir.bindings import variables_in
from ..ir.scalars import Expr, static
from ..ir.values import attributes_of, shape_of
from ..op.indexing import WINDOW
from .rewriting import Block, block_pass


def SinkWindows() -> tvm.transform.Pass:
    """Computes a sum in the pieces that are read. Each then fuses with its own reader, as the gates
    of an LSTM do.

    Before::

        z = x + h; first = sigmoid(z[:, :n]); second = tanh(z[:, n:])

    After::

        first = sigmoid(x[:, :n] + h[:, :n]); second = tanh(x[:, n:] + h[:, n:])
    """
    return block_pass("SinkWindows", _sink)


def _sink(block: Block) -> None:
    while sums := _only_cut(block):
        block.apply(functools.partial(_cut_operands, sums))


def _only_cut(block: Block) -> set[Expr]:
    """The sums that two windows or more read, and nothing else."""
    cuts = Counter(b.value.args[0] for b in block.bindings if WINDOW.matches(b.value))
    sums = {x for x, count in cuts.items() if count > 1 and block.call(x, "add") is not None}
    sums = {x for x in sums if isinstance(x, relax.DataflowVar)}
    others = (b.value for b in block.bindings if sums and not WINDOW.matches(b.value))
    return sums.difference(*map(variables_in, others))


def _cut_operands(sums: set[Expr], block: Block, value: Expr) -> Expr | None:
    if not WINDOW.matches(value) or value.args[0] not in sums:
        return None
    axes = list(
        zip(value.args[1].fields, shape_of(value), attributes_of(value)["strides"], strict=True)
    )

    def cut(operand: Expr) -> Expr:
        pairs = zip(shape_of(operand), axes[len(axes) - operand.ty.ndim :], strict=True)
        own = [(0, 1, 1) if static(size) == 1 else axis for size, axis in pairs]
        if not own:
            return operand
        begin, shape, strides = map(list, zip(*own, strict=True))
        return block.emit(op.window(operand, begin, shape, strides))

    return relax.op.add(*map(cut, block.definition(value.args[0]).args))
