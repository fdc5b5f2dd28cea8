"""Lets readers of a tuple's field, or of an alias, read the value itself."""

import tvm
import tvm_ffi
from tvm import relax

from ..ir.bindings import map_operands
from ..ir.scalars import Expr
from .rewriting import Block, block_pass


def ForwardAliases() -> tvm.transform.Pass:
    """The part of CanonicalizeBindings that fusion needs. That pass also drops `match_cast`s.

    Before::

        pair = (indices, shape); first = pair[0]; y = f(first)

    After::

        y = f(indices)
    """
    return block_pass("ForwardAliases", _forward)


def _forward(block: Block) -> None:
    known: dict[Expr, Expr] = {}
    for binding in block.bindings:
        binding = map_operands(binding, lambda operand: known.get(operand, operand))
        value = binding.value
        if isinstance(value, relax.TupleGetItem):
            whole = block.definition(value.tuple_value)
            value = whole.fields[value.index] if isinstance(whole, relax.Tuple) else value
        is_alias = isinstance(binding, relax.VarBinding) and isinstance(value, tvm.ir.Var)
        if is_alias and tvm_ffi.structural_equal(value.ty, binding.var.ty):
            known[binding.var] = value
        block.carry(binding)
    block.commit()
