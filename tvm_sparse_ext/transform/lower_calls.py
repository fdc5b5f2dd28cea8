"""Small passes on the explicit calls and allocations that the VM runs."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from ..ir.bindings import map_calls
from ..ir.scalars import Expr, bit_length, const, maximum, select, static
from ..ir.values import shape_expr
from ..limits import DEFAULT_MEMORY_LIMIT
from ..op.checks import AFTER

_IMPOSSIBLE = 1 << 59
_PAGE = 4096


def _call_pass(name: str, rewrite: Callable[[relax.Call], Expr]) -> tvm.transform.Pass:
    def transform(function: relax.Function, _mod: tvm.IRModule, _context: Any) -> relax.Function:
        return map_calls(function, rewrite)

    return relax.transform.function_pass(transform, opt_level=0, name=name)


def DropOrdering() -> tvm.transform.Pass:
    """Turns `y = after(x, token)` into `y = x`, once no later pass removes unused calls."""
    return _call_pass("DropOrdering", lambda call: call.args[0] if AFTER.matches(call) else call)


def BoundAllocations(limit: int = DEFAULT_MEMORY_LIMIT) -> tvm.transform.Pass:
    """Rounds each allocation up to a power of two, and makes one over `limit` bytes fail at once.

    TVM's pool reuses a block only for the same number of pages and never frees one, so a server
    whose sizes keep changing would otherwise grow without end.

    Before::

        alloc_storage([n * 64])

    After::

        alloc_storage([n * 64 > limit ? impossible : next_power_of_two(n * 64)])
    """

    def rewrite(call: relax.Call) -> Expr:
        if call.op != tvm.ir.Op.get("relax.memory.alloc_storage"):
            return call
        [size] = call.args[0].values
        if (known := static(size)) is not None and (known == 0 or known <= limit):
            return call
        rounded = const(1) << bit_length(maximum(size, _PAGE) - 1)
        bounded = select(
            size.astype("uint64") > const(limit).astype("uint64"), _IMPOSSIBLE, rounded
        )
        return relax.Call(
            call.op, [shape_expr([bounded]), *call.args[1:]], call.attrs, call.ty_args
        )

    return _call_pass("BoundAllocations", rewrite)
