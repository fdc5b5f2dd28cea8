"""Scalar expressions and buffers. With `relax_utils`, the home of version-sensitive TVM calls."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import tirx

Expr: TypeAlias = tvm.ir.Expr
Buffer: TypeAlias = tvm.ir.Var
Dim: TypeAlias = Expr | int
SCHEDULED, SUBROUTINE = "tirx.is_scheduled", "tse.subroutine"
_FUSED_MULTIPLY_ADDS = {"float32": "fmaf", "float64": "fma"}


def const(value: float, dtype: str = "int64") -> Expr:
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
    return is_true(equal(left, right))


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
    """Evaluates both sides. Use `tirx.if_then_else` where one may read out of bounds."""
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


def divisor(size: Dim) -> Expr:
    """`size`, or 1 if it is less. Shapes and checks may be computed before a size is known to be
    valid, so TVM must not drop this guard. Not for a product, which LLVM takes never to wrap."""
    return maximum(size if static(size) is not None else same_bits(size, "int64"), 1)


def product_fits(left: Dim, right: Dim, most: int = 2**63 - 1) -> Expr:
    """Whether the product of two sizes that are not negative is at most `most`. Only
    `left` may be a product itself."""
    # Unsigned, because TVM's simplifier reasons about signed values as if they never overflow.
    allowed = const(most).astype("uint64") // divisor(right).astype("uint64")
    return as_expr(left).astype("uint64") <= allowed


def nodes_in(value: Expr | list[Expr], kind: type | tuple[type, ...]) -> list[Expr]:
    found: list[Expr] = []
    tvm_ffi.structural_walk(value, (kind, found.append))
    return found


def contains(value: Expr, kind: type) -> bool:
    return bool(nodes_in(value, kind))


def loads_in(value: Expr) -> list[Expr]:
    return nodes_in(value, tvm.ir.TensorLoad)


def kernel_with_body(function: tirx.PrimFunc, body: tirx.Stmt) -> tirx.PrimFunc:
    block = tvm.s_tir.SBlock([], [], [], "root", body)
    return function.with_body(tvm.s_tir.SBlockRealize([], True, block))


def kernel_function(
    parameters: Sequence[Expr], body: tirx.Stmt, result: Any = None
) -> tirx.PrimFunc:
    attributes = {"s_tir": True, "tirx.noalias": True, SCHEDULED: True}
    function = tirx.PrimFunc(list(parameters), body, result).with_attrs(attributes)
    return kernel_with_body(function, body)


def subroutine(parameters: Sequence[Expr], body: tirx.Stmt) -> tirx.PrimFunc:
    """A function for kernels to call. It gives 0, or -1 once it has raised."""
    # The scope keeps LLVM from inlining it, and then taking its arrays for other memory than
    # those of the caller's other subroutines.
    scoped = tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm("steps"), body)
    return kernel_function(parameters, scoped, tvm.ir.PrimType("int32")).with_attr(SUBROUTINE, True)


def pointer_variable(dtype: str) -> Expr:
    return tirx.Var("data", tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))


def without_alignment(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM assumes 64-byte alignment, checks nothing, and crashes when that is wrong."""
    relaxed = {
        parameter: tensor_buffer(parameter.shape, str(parameter.dtype), "tensor")
        for parameter in function.params
        if tirx.is_buffer_var(parameter) and parameter.data_alignment > 1 and not parameter.strides
    }
    return substitute(function, relaxed) if relaxed else function


def signed(value: Expr, bits: int = 64) -> Expr:
    """The low `bits` of an integer, with their sign. TVM takes it that a cast never wraps and
    that a symbol which a shape has held is never negative, but does not see through this."""
    if static(value) == 0:  # TVM takes this for a null pointer
        return const(0)
    return tirx.reinterpret(f"int{bits}", value.astype(f"uint{bits}")).astype("int64")


def same_bits(value: Expr, dtype: str) -> Expr:
    """An integer with the other signedness. TVM fails on the cast of a negative constant and on
    `reinterpret` of zero, and takes it that a cast keeps the sign. It does not see through this."""
    return ~(~value).astype(dtype)


def unsigned_where(value: Expr, is_size: Callable[[Expr], bool]) -> Expr:
    """Undoes `signed` for the symbols that have turned out to be sizes."""

    def unwrap(call: Expr) -> Expr:
        inner = call.args[0].value if isinstance(call.args[0], tirx.Cast) else None
        is_signed = call.op.name == "tirx.reinterpret" and dtype_of(call) == "int64"
        return inner if is_signed and inner is not None and is_size(inner) else call

    return tvm_ffi.structural_map(value, (tvm.ir.Call, unwrap))


def is_expr(value: object) -> bool:
    return isinstance(value, tvm.ir.Expr)


def bit_length(value: Dim) -> Expr:
    """Of an int64 taken as unsigned, and 1 for zero."""
    return 64 - tirx.clz(as_expr(value) | 1).astype("int64")


def wrapping(value: Any, dtype: str = "uint64") -> Any:
    """Lets the sums and products of an unsigned type in `value` wrap, which TVM tells LLVM that
    none does. LLVM narrows them again."""
    wider = f"uint{2 * tvm.DataType(dtype).bits}"

    def widen(node: Expr) -> Expr:
        if dtype_of(node) != dtype:
            return node
        return tirx.Cast(dtype, type(node)(tirx.Cast(wider, node.a), tirx.Cast(wider, node.b)))

    return tvm_ffi.structural_map(value, [(tirx.Add, widen), (tirx.Mul, widen)])


def on_gpu() -> bool:
    """As in TOPI, kernels are written for the current target, and for a CPU without one."""
    target = tvm.target.Target.current(allow_none=True)
    return target is not None and "gpu" in target.keys


def target_architecture(target: tvm.target.Target | None = None) -> str:
    """The architecture of a CPU target: by default of the current one, or else of this machine."""
    target = target or tvm.target.Target.current(allow_none=True)
    named = target is not None and target.attrs.get("mtriple")
    return str(named or tvm.target.codegen.llvm_get_system_triple()).partition("-")[0]


def in_each_worker(body: tirx.Stmt) -> tirx.Stmt:
    """Every thread runs `body`, and takes its share of the one parallel loop that is in there."""
    return tirx.AttrStmt(0, "pragma_parallel_launch_point", const(1, "int32"), body)


def rarely(condition: Expr) -> Expr:
    """Tells LLVM to keep its registers for the code that runs when `condition` is false."""
    if on_gpu():
        return condition
    return tirx.call_llvm_pure_intrin("bool", "llvm.expect", condition, const(False, "bool"))


def is_throw(statement: tirx.Evaluate) -> bool:
    """Whether the statement leaves the kernel with an error."""
    call = statement.value
    return isinstance(call, tvm.ir.Call) and call.op.same_as(tirx.tvm_throw_last_error().op)


def rounded_product(left: Expr, right: Expr) -> Expr:
    """A float32 or float64 product that no compiler fuses with an addition into one rounding,
    because it is already fused with that of a negative zero, which changes no number."""
    dtype = dtype_of(left)
    zero = const(-0.0, dtype)
    if on_gpu():
        return tirx.call_pure_extern(dtype, _FUSED_MULTIPLY_ADDS[dtype], left, right, zero)
    # LLVM must not see that it is zero. A fence around the product instead would keep loops from
    # vectorising, and `llvm.canonicalize` crashes LLVM.
    return left * right + tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", zero)


def is_rounded_product(call: Expr) -> bool:
    """Whether `rounded_product` has made this call."""
    if call.op.name == "tirx.call_pure_extern":
        return call.args[0].value in _FUSED_MULTIPLY_ADDS.values()
    return call.op.name == "tirx.call_llvm_pure_intrin"
