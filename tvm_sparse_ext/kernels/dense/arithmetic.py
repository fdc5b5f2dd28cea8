"""Element-wise functions and reductions with TensorFlow's edge cases."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Dim,
    Expr,
    as_expr,
    const,
    dtype_of,
    is_float,
    maximum,
    minimum,
    product,
    select,
    simplify,
    static,
)
from ...ir.targets import on_gpu
from ..language import scalar, trigonometry  # noqa: F401  (adds to the functions)
from ..language.long_sums import LANES, RUN
from ..language.primitives import Primitives
from ..language.stage import injective, opaque
from .indexing import broadcast_element

SUMS = ("sum", "mean", "sqrtn")
COMBINERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **dict.fromkeys(SUMS, scalar.add),
    "prod": lambda total, x: total * x if is_float(dtype_of(x)) else scalar.multiply(total, x),
    "max": scalar.nan_maximum,
    "min": scalar.nan_minimum,
    # SparseReduceMax forgets a NaN at the next element.
    "latest_max": lambda total, x: select(total > x, total, x),
    "all": operator.and_,
    "any": operator.or_,
}

_MOST_SELECTED = 3
_MOST_UNROLLED = 8  # more parts of one width share their code, through a table


def identity(combiner: str, dtype: str) -> Expr:
    """The result of combining no elements."""
    combiner = combiner.removeprefix("latest_")
    if combiner in ("max", "min"):
        if is_float(dtype):
            return const(float("-inf" if combiner == "max" else "inf"), dtype)
        return tirx.min_value(dtype) if combiner == "max" else tirx.max_value(dtype)
    return const(int(combiner in ("prod", "all")), dtype)


def elementwise(function: str, operands: Sequence[te.Tensor], shape: Sequence[Dim]) -> te.Tensor:
    """Applies one of `scalar.FUNCTIONS` to operands that broadcast to `shape`."""
    dtype = scalar.result_dtype(function, str(operands[0].dtype))

    def element(*index: Expr) -> Expr:
        values = (scalar.widen(broadcast_element(x, index, shape)) for x in operands)
        return scalar.FUNCTIONS[function](*values).astype(dtype)

    return injective(function, shape, element)


def _may_drift(data: te.Tensor, axes: Sequence[int]) -> bool:
    """Whether a float32 sum along these axes could add more than one run to a partial sum."""
    count = static(simplify(as_expr(product(data.shape[axis] for axis in axes))))
    if count is None:
        return True
    in_lanes = list(axes) == [len(data.shape) - 1] and not on_gpu()
    return count > RUN * (LANES if in_lanes else 1)


def reduce(data: te.Tensor, combiner: str, axes: Sequence[int]) -> te.Tensor:
    """Combines the elements along `axes`, which are dropped."""
    dtype = str(data.dtype)
    count = as_expr(product(data.shape[axis] for axis in axes))
    working = scalar.working_dtype(dtype)
    known = static(simplify(count))
    if combiner in ("sum", "mean") and is_float(dtype) and _may_drift(data, axes):
        working = "float64"
    elif combiner == "mean" and not is_float(dtype):
        working = "uint64" if dtype == "uint64" else "int64"
    reducer = te.comm_reducer(
        lambda x, y: COMBINERS[combiner](x, y), lambda _: identity(combiner, working)
    )
    shape = [size for axis, size in enumerate(data.shape) if axis not in axes]
    steps = {axis: te.reduce_axis((const(0), data.shape[axis]), f"k{axis}") for axis in axes}

    def combine(*index: Expr) -> Expr:
        kept = iter(index)
        full = [steps[a].var if a in steps else next(kept) for a in range(len(data.shape))]
        return reducer(data(*full).astype(working), axis=list(steps.values()))

    empty = identity(combiner, dtype)
    if combiner == "mean" and is_float(dtype):
        empty = const(math.nan, dtype)
    elif combiner == "max" and dtype == "int32":
        empty = ~tirx.max_value(dtype)  # CUDA takes the literal for a long, which `max` refuses
    if known == 0:
        return injective("reduced", shape, lambda *_: empty)
    combined = te.compute(shape, combine, name=combiner)
    if working == dtype and combiner != "mean" and known:
        return combined

    def finish(*index: Expr) -> Expr:
        result = normalize(as_expr(combined(*index)), combiner, count).astype(dtype)
        # TVM initialises a reduction in its first step, so never when it has no steps.
        return result if known else select(count > 0, result, empty)

    return injective("reduced", shape, finish)


def normalize(total: Expr, combiner: str, count: Expr) -> Expr:
    """The result of `combiner` for `count` elements that add up to `total`."""
    dtype = str(total.ty.dtype)
    if combiner == "sqrtn":
        return total / tirx.sqrt(count.astype(dtype))
    if combiner == "mean":
        divide = operator.truediv if is_float(dtype) else scalar.truncate_divide
        return divide(total, count.astype(dtype))
    return total


def _selected(parts: Sequence[te.Tensor], axis: int, *index: Expr) -> Expr:
    """An element of a concatenation. It reads every part, which on a GPU costs less than the
    launches that fusing saves."""
    first, *rest = parts
    place, size = index[axis], int(first.shape[axis])

    def at(position: Expr) -> list[Expr]:
        return [*index[:axis], position, *index[axis + 1 :]]

    if not rest:
        return first(*index)
    later = _selected(rest, axis, *at(maximum(place - size, 0)))
    return select(place < size, first(*at(minimum(place, size - 1))), later)


def concat(parts: Sequence[te.Tensor], axis: int) -> te.Tensor:
    """A concatenation that copies each part in turn. TOPI's tests each element for each part."""
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    rows = product(shape[:axis])
    if on_gpu() and len(parts) <= _MOST_SELECTED and all(static(x.shape[axis]) for x in parts):
        return injective("concat", shape, functools.partial(_selected, parts, axis))

    def body(k: Primitives, *buffers: Buffer) -> None:
        out = k.flat(buffers[-1], [rows, product(shape[axis:])])

        def copy(source: Buffer, offset: Dim) -> None:
            k.map(source.shape, lambda r, c: k.store(out, [r, offset + c], source[r, c]))

        # The parts of each static width, and where they go.
        alike: dict[int | None, list[tuple[Buffer, Expr]]] = {}
        offset = const(0)
        for part in buffers[:-1]:
            width = product(part.shape[axis:])
            alike.setdefault(static(width), []).append((part, offset))
            offset = k.let(offset + width)
        for width, group in alike.items():
            if width is None or len(group) <= _MOST_UNROLLED or on_gpu():
                for part, offset in group:
                    copy(k.flat(part, [rows, product(part.shape[axis:])]), offset)
                continue
            table = k.stack([len(group), 2], "int64")
            for number, (part, offset) in enumerate(group):
                k.store(table, [number, 0], k.address(part.data).astype("int64"))
                k.store(table, [number, 1], offset)
            with k.loop(0, len(group)) as number:
                address = k.let(table[number, 0]).astype("uint64")
                copy(k.view(address, [rows, width], str(out.dtype)), k.let(table[number, 1]))

    return opaque("concat", parts, [(shape, str(parts[0].dtype))], body)[0]
