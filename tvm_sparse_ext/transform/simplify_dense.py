"""Drops the moves and the repeats that exported layers are full of."""

import tvm
from tvm import relax

from ..ir.bindings import callee_name
from ..ir.scalars import Expr
from ..op.checks import AFTER, CHECK_SIZES
from ..op.indexing import BROADCAST
from .dense_forms import Forms
from .rewriting import Block, block_pass


def SimplifyDense() -> tvm.transform.Pass:
    """Computes each value once, joins chains of reshapes and transposes, and leaves broadcasts to
    the operators that read them. A product of vectors becomes a sum, which fuses.

    Before::

        a = reshape(matmul(reshape(x, [n * 20, 8]), w), [n, 20, 4])
        y = a * broadcast(c, [n, 20, 4])

    After::

        y = matmul(x, w) * c
    """
    return block_pass("SimplifyDense", simplify_dense)


def _is_computed(value: Expr) -> bool:
    if isinstance(value, relax.TupleGetItem):
        return True
    name = callee_name(value)
    is_other = name.startswith("relax.call_") or AFTER.matches(value) or CHECK_SIZES.matches(value)
    return name.startswith("relax.") and not is_other and not tvm.ir.is_prim_expr(value)


def simplify_dense(block: Block) -> None:
    forms = Forms(block)
    for binding in block.bindings:
        value, better = binding.value, binding.var
        if isinstance(binding, relax.VarBinding) and _is_computed(value):
            if isinstance(value, relax.Call) and (simpler := forms.simpler(value)) is not None:
                better = simpler
            elif not BROADCAST.matches(value):  # which is free, as long as it has one reader
                better = forms.first_of(binding)
        if better.same_as(binding.var):
            block.carry(binding)
        else:
            block.rebind(binding.var, better)
    block.commit()
