"""What one row of a batch costs an operator. A `family` is the symbols that count the rows."""

from collections.abc import Iterable, Sequence

from tvm import relax

from ..ir.scalars import (
    Dim,
    Expr,
    const,
    dtype_of,
    maximum,
    product,
    simplify,
    static,
    substitute,
    symbols_in,
)
from ..ir.values import shape_of
from ..kernels.language.memory import byte_count
from .matching import name_of
from .row_axes import mentions, tensors_of

#: An operator with more than this in one row, or in its weights, shares out its own work better.
LARGEST_BYTES = 1 << 18
#: About the cycles for each element of a result, where that is not a quarter.
_CYCLES = {"find_keys": 40, "fingerprint": 25, "search_sorted": 25, "equal_strings": 8, "pick": 1}
_CYCLES |= dict.fromkeys(("exp", "log", "sigmoid", "tanh", "erf", "erfc", "pack_panels"), 1)
_PRODUCTS_PER_CYCLE = 16


def costs_of_a_row(calls: Sequence[relax.Call], family: Sequence[Expr]) -> list[Dim]:
    """About the cycles of a row in all the calls, and its bytes in the largest result."""
    cycles = sum(_per_row(_cycles(call), family) for call in calls)
    return [simplify(cycles), _largest(_per_row(_bytes(call), family) for call in calls)]


def _per_row(amount: Dim, family: Sequence[Expr]) -> Dim:
    if isinstance(amount, int):
        return amount
    return simplify(substitute(amount, dict.fromkeys(family, const(1))))


def _largest(amounts: Iterable[Dim]) -> Dim:
    amounts = list(amounts)
    result: Dim = max(static(amount) or 0 for amount in amounts)
    for amount in amounts:
        if static(amount) is None:
            result = maximum(result, amount)
    return simplify(result)


def _bytes(tensor: Expr) -> Dim:
    return byte_count(shape_of(tensor), dtype_of(tensor))


def is_small(call: relax.Call, family: Sequence[Expr]) -> bool:
    """Whether a row of the call suits one thread."""
    is_product = name_of(call).endswith("matmul")
    measured = [call, *(x for x in tensors_of(call) if is_product or mentions([x.ty], set(family)))]
    if (
        is_product
        and symbols_in([call.args[1].ty])
        and not mentions([call.args[1].ty], set(family))
    ):
        return False  # weights of any size
    return all((static(_per_row(_bytes(x), family)) or 0) <= LARGEST_BYTES for x in measured)


def _cycles(call: relax.Call) -> Dim:
    name, count = name_of(call), product(shape_of(call))
    if name.endswith("matmul"):
        return count * (shape_of(call.args[1])[-2] + 8) // _PRODUCTS_PER_CYCLE
    if name in ("reduce", "top_positions"):
        return product(shape_of(call.args[0])) // 2
    if name == "join_columns":
        return count // 4 + 3 * len(call.args)
    if name == "reshape":
        return 0
    return count * _CYCLES[name] if name in _CYCLES else count // 4 + 1
