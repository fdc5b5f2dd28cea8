"""SparseReshape: a plan made from the two shapes, then an injective stage over the entries."""

from collections.abc import Callable

from tvm import te, tirx

from ...ir.scalars import (
    Buffer,
    Expr,
    all_of,
    any_of,
    as_expr,
    as_index,
    bit_length,
    clamp,
    const,
    equal,
    maximum,
    select,
    static,
)
from ...ir.workarounds import product_fits, signed
from ..language.builder import Cell
from ..language.primitives import Primitives
from ..language.stage import injective, opaque

_SMALL_BITS = 31
_MOST_UNROLLED_AXES = 6  # TVM takes exponential time to simplify nested divisions


def reshape_plan(
    entries: Expr, width: Expr, prev_shape: te.Tensor, new_shape: te.Tensor, node: str = ""
) -> list[te.Tensor]:
    """Checks the shapes. Returns the resolved shape, and a plan that holds whether the shape is
    unchanged, then the old sizes, then the new ones, then a reciprocal of each new one."""
    prev_rank, new_rank = prev_shape.shape[0], new_shape.shape[0]

    def body(k: Primitives, prev: Buffer, new: Buffer, shape: Buffer, plan: Buffer) -> None:
        prev, new = k.fetch(prev), k.fetch(new)
        k.publish(plan, lambda host: make_plan(k, prev, new, host))
        k.map([new_rank], lambda axis: k.store(shape, axis, plan[1 + prev_rank + axis]))

    def make_plan(k: Primitives, prev: Buffer, new: Buffer, plan: Buffer) -> None:
        k.require(equal(width, prev_rank), "indices of width ", width, " for rank ", prev_rank)
        elements = k.cell(1)
        with k.loop(0, prev_rank) as axis:
            size = k.let(prev[axis])
            _multiply(k, elements, size, axis, "the shape")
            k.store(plan, 1 + axis, size)
        inferred = _infer_size(k, new, elements.get())
        unchanged = k.cell(equal(prev_rank, new_rank))
        with k.loop(0, new_rank) as axis:
            size = k.let(select(equal(new[axis], -1), inferred, new[axis]))
            k.store(plan, 1 + prev_rank + axis, size)
            k.store(plan, 1 + prev_rank + new_rank + axis, _reciprocal(size))
            with k.if_(unchanged.get()):
                unchanged.set(equal(size, prev[axis]))
        k.require(
            any_of(unchanged.get(), equal(entries, 0), elements.get() > 0),
            *("a shape with no elements cannot hold ", entries, " entries"),
        )
        k.store(plan, 0, unchanged.get().astype("int64"))

    outputs = [([new_rank], "int64"), ([1 + prev_rank + 2 * new_rank], "int64")]
    return opaque("reshape_plan", [prev_shape, new_shape], outputs, body, node)


def _shift(divisor: Expr) -> Expr:
    return _SMALL_BITS + bit_length(clamp(divisor, 2, 1 << _SMALL_BITS) - 1)


def _reciprocal(divisor: Expr) -> Expr:
    """The number for which `(n * it) >> _shift(divisor)` is `n // divisor` for n below 2^31."""
    return tirx.truncdiv((const(1) << _shift(divisor)) - 1, maximum(divisor, 1)) + 1


def _multiply(k: Primitives, elements: Cell, size: Expr, axis: Expr, what: str) -> None:
    k.require(size >= 0, "size ", axis, f" of {what} is negative: ", size)
    so_far = elements.get()
    k.require(product_fits(so_far, size), f"{what} has more than 2^63 elements")
    elements.set(so_far * size)


def _infer_size(k: Primitives, new: Buffer, elements: Expr) -> Expr:
    """What a -1 in `new` stands for. Checks that `new` then has `elements` elements."""
    unknowns, known = k.cell(0), k.cell(1)
    with k.loop(0, new.shape[0]) as axis:
        size = k.let(new[axis])
        unknowns.add(equal(size, -1).astype("int64"))
        _multiply(k, known, k.let(select(equal(size, -1), 1, size)), axis, "the new shape")
    inferring, given = k.let(unknowns.get() > 0), known.get()
    k.require(unknowns.get() <= 1, "only one size of the new shape may be -1")
    k.require(any_of(~inferring, given > 0), "cannot infer a size next to a size of zero")
    inferred = k.let(select(inferring, tirx.truncdiv(elements, tirx.max(given, const(1))), 1))
    k.require(
        equal(inferred * given, elements),
        *("cannot reshape ", elements, " dense elements: the given sizes multiply to ", given),
    )
    return inferred


def reshape_indices(sparse_indices: te.Tensor, plan: te.Tensor, new_rank: Expr) -> te.Tensor:
    """Flattens each index and splits it again. As in TensorFlow, nothing checks its bounds."""
    entries, prev_rank = sparse_indices.shape
    unchanged = plan[0] > 0
    ranks = static(prev_rank), static(new_rank)
    if ranks[0] is None or ranks[1] is None or ranks[1] > _MOST_UNROLLED_AXES:
        return _reshape_any_rank(sparse_indices, plan, new_rank)
    prev_sizes = [as_expr(plan[1 + axis]) for axis in range(ranks[0])]
    new_sizes = [tirx.max(plan[1 + ranks[0] + axis], const(1)) for axis in range(ranks[1])]

    def element(entry: Expr, column: Expr) -> Expr:
        flat = const(0, "uint64")  # unsigned, because indices out of bounds may overflow
        for axis, size in enumerate(prev_sizes):
            flat = flat * size.astype("uint64") + sparse_indices[entry, axis].astype("uint64")

        def coordinate(divide: Callable[[Expr, int], Expr]) -> Expr:
            # Every column is computed and one chosen, so that the columns share their divisions.
            rest, result = signed(flat), const(0)
            for axis in reversed(range(1, len(new_sizes))):
                quotient = divide(rest, axis)
                result = select(equal(column, axis), rest - quotient * new_sizes[axis], result)
                rest = quotient
            return select(equal(column, 0), rest, result)

        def by_reciprocal(number: Expr, axis: int) -> Expr:
            reciprocal = plan[1 + len(prev_sizes) + len(new_sizes) + axis].astype("uint64")
            scaled = number.astype("uint64") * reciprocal
            return (scaled >> _shift(new_sizes[axis]).astype("uint64")).astype("int64")

        result = tirx.if_then_else(
            flat < const(1 << _SMALL_BITS, "uint64"),
            coordinate(by_reciprocal),
            coordinate(lambda number, axis: tirx.truncdiv(number, new_sizes[axis])),
        )
        if ranks[0] == ranks[1]:
            return select(unchanged, sparse_indices[entry, column], result)
        return result

    return injective("reshape_indices", [entries, new_rank], element)


def _reshape_any_rank(sparse_indices: te.Tensor, plan: te.Tensor, new_rank: Expr) -> te.Tensor:
    """`reshape_indices` by reductions, for a rank that is high or known only at run time."""
    entries, prev_rank = sparse_indices.shape
    prev_rank, new_rank = as_index(prev_rank), as_index(new_rank)
    multiply = te.comm_reducer(lambda a, b: a * b, lambda dtype: const(1, str(dtype)))

    def strides(first: Expr | int, rank: Expr) -> te.Tensor:
        later = te.reduce_axis((const(0), rank), "later")
        size = tirx.max(plan[first + later], const(1))
        return te.compute([rank], lambda axis: multiply(select(later > axis, size, 1), axis=later))

    prev_strides, new_strides = strides(1, prev_rank), strides(1 + prev_rank, new_rank)
    axis = te.reduce_axis((const(0), prev_rank), "axis")
    flat = te.compute(
        [entries], lambda i: te.sum(sparse_indices[i, axis] * prev_strides[axis], axis)
    )

    def element(entry: Expr, column: Expr) -> Expr:
        # TVM leaves a sum of no terms unset.
        outer = tirx.truncdiv(select(prev_rank > 0, flat[entry], 0), new_strides[column])
        size = tirx.max(plan[1 + prev_rank + column], const(1))
        split = select(equal(column, 0), outer, tirx.truncmod(outer, size))
        unchanged = all_of(plan[0] > 0, column < prev_rank)
        return tirx.if_then_else(unchanged, sparse_indices[entry, column], split)

    return injective("reshape_indices", [entries, new_rank], element)
