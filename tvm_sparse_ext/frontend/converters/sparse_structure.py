"""Operators that rearrange the entries of sparse tensors."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...ir.scalars import (
    Dim,
    all_of,
    any_of,
    as_expr,
    clamp,
    describe,
    equal,
    minimum,
    product,
)
from ..context import Context
from ..library.arithmetic import compute
from ..library.indexing import positions
from ..library.reductions import reduce
from ..library.shapes import column, concatenate, vector
from ..library.sparse import SPARSE_RANKS, Sparse, reorder, require_in_bounds, sparse, take
from ..registry import SECOND, converter
from ..values import Value


@converter("SparseReorder", sizes=[2], ranks=SPARSE_RANKS, moves=SECOND)
def sparse_reorder(c: Context, *operands: Value) -> list[Value]:
    return reorder(c, sparse(c, *operands)).outputs()[:2]


@converter("SparseConcat", sizes=range(2, 1000), moves=SECOND)
def sparse_concat(c: Context, *operands: Value, concat_dim: int) -> list[Value]:
    count = len(operands) // 3
    parts = [sparse(c, *operands[i::count]) for i in range(count)]
    axis = c.axis(concat_dim, len(parts[0].shape))
    shape, shifted = [0 if a == axis else size for a, size in enumerate(parts[0].shape)], []
    for part in parts:
        pairs = enumerate(zip(part.shape, shape, strict=False))
        fits = all_of(
            len(part.shape) == len(shape), *(equal(*pair) for a, pair in pairs if a != axis)
        )
        c.require(
            fits,
            ["cannot join the shapes ", *describe(parts[0].shape), " and ", *describe(part.shape)],
        )
        has_room = any_of(equal(part.values.size, 0), as_expr(product(part.shape)) > 0)
        c.require(has_room, ["there are entries in the empty shape ", *describe(part.shape)])
        offset = vector([size if a == axis else 0 for a, size in enumerate(shape)])
        shifted.append(compute(c, "AddV2", part.indices, offset))
        shape[axis] = c.simplify(shape[axis] + part.shape[axis])
    indices, values = concatenate(c, shifted, 0), concatenate(c, [p.values for p in parts], 0)
    return reorder(c, Sparse(indices, c.relabel(values, indices.shape[:1]), shape)).outputs()


def _slice(c: Context, x: Sparse, start: Sequence[Dim], size: Sequence[Dim]) -> Sparse:
    moved = compute(c, "Sub", x.indices, vector(start))
    inside = compute(
        c,
        "LogicalAnd",
        compute(c, "GreaterEqual", x.indices, vector(start)),
        compute(c, "Less", moved, vector(size)),
    )
    shape = [
        c.simplify(clamp(own - first, 0, n))
        for own, first, n in zip(x.shape, start, size, strict=True)
    ]
    return take(c, Sparse(moved, x.values, shape), positions(c, reduce(c, inside, "all", [1])))


@converter("SparseSlice", sizes=[2, 3, 4], ranks={**SPARSE_RANKS, 3: 1, 4: 1}, moves=SECOND)
def sparse_slice(
    c: Context, indices: Value, values: Value, shape: Value, start: Value, size: Value
) -> list[Value]:
    x = sparse(c, indices, values, shape)
    first, count = (
        c.sizes(c.with_shape(v, [len(x.shape)], "start and size")) for v in (start, size)
    )
    c.require(all_of(*(n >= 0 for n in count)), ["the size ", *describe(count), " is negative"])
    return _slice(c, x, first, count).outputs()


def _split_values(attributes: Mapping[str, Any]) -> slice:
    return slice(attributes["num_split"], 2 * attributes["num_split"])


@converter("SparseSplit", sizes=[3], moves=_split_values)
def sparse_split(c: Context, axis: Value, *operands: Value, num_split: int) -> list[Value]:
    x = sparse(c, *operands)
    along = c.axis(axis, len(x.shape))
    size = x.shape[along]
    c.require(as_expr(size) >= num_split, ["cannot split a size of ", size, f" in {num_split}"])
    coordinates = column(c, x.indices, along)
    require_in_bounds(c, x)
    starts = [i * (size // num_split) + minimum(i, size % num_split) for i in range(num_split + 1)]
    pieces = []
    for begin, end in itertools.pairwise(map(c.simplify, starts)):
        low, high = (Value.of_elements(edge, "int64") for edge in (begin, end))
        inside = compute(
            c,
            "LogicalAnd",
            compute(c, "GreaterEqual", coordinates, low),
            compute(c, "Less", coordinates, high),
        )
        indices, values, _ = take(c, x, positions(c, inside))
        offset = vector([begin if a == along else 0 for a in range(len(x.shape))])
        shape = [c.simplify(end - begin) if a == along else own for a, own in enumerate(x.shape)]
        pieces.append(Sparse(compute(c, "Sub", indices, offset), values, shape).outputs())
    return [piece[part] for part in range(3) for piece in pieces]
