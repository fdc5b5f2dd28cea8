"""Shorthand for scalar expressions, sizes and buffers."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

Expr: TypeAlias = tvm.ir.Expr
Buffer: TypeAlias = tvm.ir.Var
Dim: TypeAlias = Expr | int


def const(value: float, dtype: str = "int64") -> Expr:
    """A typed constant. Masks need one: TVM cuts a Python integer in `&`, `|` or `^` to 32 bits."""
    return tirx.const(value, dtype)


def as_expr(value: Dim) -> Expr:
    if isinstance(value, bool):
        return const(value, "bool")
    if isinstance(value, int):
        return const(int(value))
    return value.asobject() if isinstance(value, tvm.runtime.ObjectConvertible) else value


def product(factors: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, factors, 1)


def tensor_buffer(shape: Sequence[Dim], dtype: str, name: str) -> Buffer:
    dims = [as_expr(dim) for dim in shape]
    return tirx.decl_buffer(dims, dtype, name, data_alignment=1, layout=None)


def static(value: Dim) -> int | None:
    """The value of a constant, else None."""
    if isinstance(value, int):
        return value
    return int(value.value) if isinstance(value, tirx.IntImm) else None


def plain(value: Dim) -> Dim:
    """A Python int for a constant, so that it can be compared and printed."""
    known = static(value)
    return value if known is None else known


def simplify(value: Dim) -> Dim:
    if isinstance(value, int):
        return value
    return plain(tvm.sym.Analyzer().simplify(as_expr(value)))


def is_true(condition: Expr | bool) -> bool:
    return static(simplify(condition)) == 1


def is_false(condition: Expr | bool) -> bool:
    return static(simplify(condition)) == 0


def same(left: Dim, right: Dim) -> bool:
    """Whether two sizes are equal for every input."""
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    return (is_expr(left) and as_expr(left).same_as(right)) or is_true(equal(left, right))


def same_shape(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def equal(left: Dim, right: Dim) -> Expr:
    # `==` on TVM expressions gives a lazy object whose truth value is identity.
    left = as_expr(left)
    if dtype_of(left) == "bool":  # TVM would compare them as floats
        return negate(left ^ right)
    return as_expr(left == right)


def negate(condition: Expr | bool) -> Expr:
    return tirx.Not(as_expr(condition))


def all_of(*conditions: Expr | bool) -> Expr:
    return tirx.all(*map(as_expr, conditions or [True]))


def any_of(*conditions: Expr | bool) -> Expr:
    return tirx.any(*map(as_expr, conditions or [False]))


def select(condition: Expr | bool, chosen: Dim, otherwise: Dim) -> Expr:
    """A choice that evaluates both sides. Where one may read out of bounds, use `if_then_else`."""
    condition, sides = as_expr(condition), [as_expr(chosen), as_expr(otherwise)]
    if any(map(_has_guard, sides)):
        # TVM simplifies a side as if it ran only when chosen, unless the condition is hidden.
        condition = ~~condition.astype("int32") > 0
    return tirx.Select(condition, *sides)


def _has_guard(value: Expr) -> bool:
    """Whether a computation on memory keeps an index in range, or a divisor from zero."""
    reads = [load.indices for load in loads_in(value)]
    reads += [c.args[1:] for c in nodes_in(value, tvm.ir.Call) if c.op.name == "te.tensor_load"]
    divisors = [node.b for node in nodes_in(value, (tirx.Div, tirx.Mod))]
    return bool(reads and nodes_in(reads + divisors, (tirx.Min, tirx.Max, tirx.Select)))


def minimum(left: Dim, right: Dim) -> Expr:
    return tirx.min(as_expr(left), as_expr(right))


def maximum(left: Dim, right: Dim) -> Expr:
    return tirx.max(as_expr(left), as_expr(right))


def clamp(value: Dim, low: Dim, high: Dim) -> Expr:
    return maximum(minimum(value, high), low)


def as_index(value: Any) -> Expr:
    """An element of an integer tensor as int64."""
    return as_expr(value).astype("int64")


def outside(position: Expr, size: Dim) -> Expr:
    return any_of(position < 0, position >= size)


def ravel(coordinates: Sequence[Dim], shape: Sequence[Dim], dtype: str = "int64") -> Expr:
    """The row-major position of `coordinates`."""
    position = const(0, dtype)
    for coordinate, size in zip(coordinates, shape, strict=True):
        position = position * size + coordinate
    return position


def unravel(position: Expr, shape: Sequence[Dim]) -> list[Expr]:
    """The coordinates of a row-major position that lies inside `shape`."""
    coordinates = []
    for size in reversed(shape[1:]):
        divisor = maximum(size, 1)
        coordinates.append(tirx.truncmod(position, divisor))
        position = tirx.truncdiv(position, divisor)
    return [position, *reversed(coordinates)] if len(shape) else []


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def symbol(name: str) -> Expr:
    return tirx.Var(name, "int64")


def symbols_in(values: Iterable[Any]) -> list[Expr]:
    """The integer symbols that expressions or types mention, in order of appearance."""
    variables = nodes_in([v for v in values if not isinstance(v, int)], tvm.ir.Var)
    return list(dict.fromkeys(filter(tvm.ir.is_prim_var, variables)))


def substitute(value: Any, replacements: Mapping[Expr, Expr]) -> Any:
    return tvm_ffi.structural_map(value, (tvm.ir.Var, lambda v: replacements.get(v, v)))


def describe(dims: Iterable[Dim]) -> list[str | Dim]:
    """The pieces of a message that shows `dims` as `[2, 3]`."""
    pieces = [piece for dim in dims for piece in (", ", plain(dim))]
    return ["[", *pieces[1:], "]"]


def nodes_in(value: Expr | list[Expr], kind: type | tuple[type, ...]) -> list[Expr]:
    found: list[Expr] = []
    tvm_ffi.structural_walk(value, (kind, found.append))
    return found


def contains(value: Expr, kind: type) -> bool:
    return bool(nodes_in(value, kind))


def loads_in(value: Expr) -> list[Expr]:
    return nodes_in(value, tvm.ir.TensorLoad)


def is_expr(value: object) -> bool:
    return isinstance(value, tvm.ir.Expr)


def bit_length(value: Dim) -> Expr:
    """The number of bits in an int64 taken as unsigned, and 1 for zero."""
    return 64 - tirx.clz(as_expr(value) | 1).astype("int64")
