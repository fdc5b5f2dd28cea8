"""What values mean, whichever operators happen to compute them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from ..ir.bindings import callee_name
from ..ir.scalars import Expr, as_expr, dtype_of, is_integer, same, same_shape, static, substitute
from ..ir.values import attributes_of, constant_array, is_constant, known_shape, shape_of
from ..op.dense import ELEMENTWISE, REDUCE
from ..op.indexing import BROADCAST, GATHER, WINDOW
from ..op.matmul import MATMUL
from ..op.selection import NONZERO
from ..op.traits import Trait, has_trait
from .rewriting import Block


def is_elementwise(value: Expr) -> bool:
    return has_trait(value, Trait.ELEMENTWISE)


def name_of(value: Expr) -> str:
    """The short name of a call's operator, or of its function if it is `elementwise`."""
    own = attributes_of(value).get("function") if isinstance(value, relax.Call) else None
    return own or callee_name(value).rpartition(".")[2]


def function_call(block: Block, value: Expr, function: str) -> relax.Call | None:
    call = block.call(value, ELEMENTWISE)
    return call if call is not None and attributes_of(call)["function"] == function else None


def product(block: Block, value: Expr) -> relax.Call | None:
    """The call, if `value` is an element-wise product: the importers' or the stock one."""
    call = function_call(block, value, "multiply")
    return block.call(value, "multiply") if call is None else call


def matmul(block: Block, value: Expr) -> relax.Call | None:
    call = block.call(value, MATMUL)
    return block.call(value, "matmul") if call is None else call


def unbroadcast(block: Block, value: Expr) -> Expr:
    while (call := block.call(value, BROADCAST)) is not None:
        value = call.args[0]
    return value


def uniform(block: Block, value: Expr) -> Any:
    """The one number that every element is, or None."""
    value = unbroadcast(block, value)
    while (call := block.call(value, "reshape")) is not None:
        value = unbroadcast(block, call.args[0])
    source = block.origin(value)
    if not is_constant(source):
        return None
    array = constant_array(source)
    is_uniform = 0 < array.size <= 4096 and bool(np.all(array == array.flat[0]))
    return array.flat[0].item() if is_uniform else None


def as_vector(block: Block, value: Expr) -> Expr | None:
    """The vector that a column `[n, 1]` was made from."""
    call = block.call(value, "reshape")
    if call is None or call.args[0].ty.ndim != 1:
        return None
    return call.args[0] if same_shape(shape_of(value), [*shape_of(call.args[0]), 1]) else None


def unwidened(block: Block, value: Expr) -> Expr:
    """The int32 tensor that an int64 one was cast from."""
    call = block.call(value, "astype")
    widens = call is not None and (dtype_of(call.args[0]), dtype_of(value)) == ("int32", "int64")
    return call.args[0] if call is not None and widens else value


def as_column(block: Block, value: Expr, narrowed: bool = False) -> tuple[Expr, int] | None:
    """`(matrix, j)` for `matrix[:, j]`. With `narrowed`, a cast to int32 may follow the slice."""
    cast = block.call(value, "astype")
    if narrowed and cast is not None and is_integer(dtype_of(cast.args[0])):
        value = cast.args[0]
    reshape = block.call(value, "reshape")
    call = None if reshape is None else block.call(reshape.args[0], WINDOW)
    if call is None or value.ty.ndim != 1 or attributes_of(call)["strides"] != (1, 1):
        return None
    matrix, (first_row, column) = call.args[0], map(static, call.args[1].fields)
    rows, width = shape_of(matrix)
    whole = first_row == 0 and same_shape(shape_of(call), [rows, 1]) and static(width) is not None
    return (matrix, column) if whole and column is not None else None


def row_gather(block: Block, value: Expr) -> relax.Call | None:
    """The call, if `value` is `data[indices]` for a vector of indices."""
    call = block.call(value, GATHER)
    if call is None or attributes_of(call)["axis"] != 0 or call.args[1].ty.ndim != 1:
        return None
    return call


def as_filtered(block: Block, value: Expr) -> tuple[Expr, Expr] | None:
    """`(data, mask)` for `data[mask]`."""
    gather = row_gather(block, value)
    if gather is None:
        return None
    positions = gather.args[1]
    if column := as_column(block, positions):
        source = column[0]
    elif (reshape := block.call(positions, "reshape")) is not None:
        source = reshape.args[0]
    else:
        return None
    nonzero = block.call(source, NONZERO)
    if nonzero is None or nonzero.args[0].ty.ndim != 1 or dtype_of(nonzero.args[0]) != "bool":
        return None
    return gather.args[0], nonzero.args[0]


def conjuncts(block: Block, mask: Expr) -> list[Expr]:
    """The conditions that `mask` is the conjunction of, less those that always hold."""
    mask = unbroadcast(block, mask)
    if (call := block.call(mask, "logical_and")) is not None:
        return [term for operand in call.args for term in conjuncts(block, operand)]
    return [] if uniform(block, mask) is True else [mask]


def rowwise_source(block: Block, value: Expr, is_source: Callable[[Expr], bool]) -> Expr | None:
    """The one tensor, among those that `is_source` accepts, that `value` is a function of, if
    each row of `value` depends on the same row of that tensor and on constants alone."""
    rows, sources, pending, seen = shape_of(value)[0], set(), [value], set()
    while pending:
        current = block.origin(pending.pop())
        if current in seen:
            continue
        seen.add(current)
        made = block.definition(current)
        if is_source(current):
            sources.add(current)
        elif not _keeps_rows(block, current, rows):
            return None
        else:
            tensors = [x for x in made.args if isinstance(x.ty, relax.TensorType)]
            pending += [x for x in tensors if not is_constant(block.origin(x))]
    return sources.pop() if len(sources) == 1 else None


def _keeps_rows(block: Block, value: Expr, rows: Any) -> bool:
    made, shape = block.definition(value), known_shape(value.ty)
    if not isinstance(made, relax.Call) or not shape or not same(shape[0], rows):
        return False
    if REDUCE.matches(made):
        return 0 not in attributes_of(made)["axes"]
    if block.call(value, "reshape") is not None:
        return same(shape_of(made.args[0])[0], rows)
    if not is_elementwise(made) and not BROADCAST.matches(made):
        return False
    variables = [
        x
        for x in made.args
        if isinstance(x.ty, relax.TensorType) and not is_constant(block.origin(x))
    ]
    return all(x.ty.ndim == len(shape) for x in variables)


def recompute(block: Block, value: Expr, source: Expr, replacement: Expr) -> Expr:
    """Emits the row-wise function from `source` to `value` again, on `replacement`."""
    sizes = {shape_of(source)[0]: as_expr(shape_of(replacement)[0])}
    done = {block.origin(source): replacement}

    def visit(operand: Expr) -> Expr:
        if not isinstance(operand.ty, relax.TensorType):
            return substitute(operand, sizes)
        origin = block.origin(operand)
        if not is_constant(origin) and origin not in done:
            made = block.definition(origin)
            done[origin] = block.emit(relax.Call(made.op, list(map(visit, made.args)), made.attrs))
        return done.get(origin, origin)

    return visit(value)


def concat(block: Block, value: Expr) -> tuple[list[Expr], int] | None:
    """The parts and the axis, if `value` is a concatenation whose sizes all have names."""
    if isinstance(value, relax.Call):
        call = block.call(value, "concat")
    else:
        call = block.maker(value, "concat")
    if call is None or call.attrs.axis is None or known_shape(call.ty) is None:
        return None
    parts, axis = block.definition(call.args[0]), int(call.attrs.axis) % call.ty.ndim
    if not isinstance(parts, relax.Tuple):
        return None
    others = [size for place, size in enumerate(shape_of(call)) if place != axis]
    for part in parts.fields:
        if (shape := known_shape(part.ty)) is None or 0 in map(static, shape):
            return None
        if not same_shape([*shape[:axis], *shape[axis + 1 :]], others):
            return None
    return list(parts.fields), axis
