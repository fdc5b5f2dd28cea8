"""Scalar expressions that get round what TVM 0.27 and LLVM wrongly assume."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from .scalars import Dim, Expr, as_expr, const, dtype_of, maximum, static, substitute, tensor_buffer
from .targets import on_gpu

_FUSED_MULTIPLY_ADDS = {"float32": "fmaf", "float64": "fma"}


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


def without_alignment(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The function, with no alignment assumed of its tensors. TVM assumes 64 bytes, checks nothing,
    and crashes when that is wrong."""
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


def wrapping(value: Any, dtype: str = "uint64") -> Any:
    """Lets the sums and products of an unsigned type in `value` wrap, which TVM tells LLVM that
    none does. LLVM narrows them again."""
    wider = f"uint{2 * tvm.DataType(dtype).bits}"

    def widen(node: Expr) -> Expr:
        if dtype_of(node) != dtype:
            return node
        return tirx.Cast(dtype, type(node)(tirx.Cast(wider, node.a), tirx.Cast(wider, node.b)))

    return tvm_ffi.structural_map(value, [(tirx.Add, widen), (tirx.Mul, widen)])


def rarely(condition: Expr) -> Expr:
    """Tells LLVM to keep its registers for the code that runs when `condition` is false."""
    if on_gpu():
        return condition
    return tirx.call_llvm_pure_intrin("bool", "llvm.expect", condition, const(False, "bool"))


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
