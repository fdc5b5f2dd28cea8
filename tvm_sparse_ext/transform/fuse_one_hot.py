"""Turns the product of a one-hot and constant weights into a lookup."""

import functools

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..ir.scalars import Expr, dtype_of, is_float, same, same_shape, static
from ..ir.values import attributes_of, constant, constant_array, is_constant, shape_of
from ..op.dense import REDUCE
from ..op.indexing import ONE_HOT
from ..op.operands import INDEX_DTYPES, as_tensor
from ..op.segment import SEGMENT_REDUCE
from . import matching
from .rewriting import Block, block_pass

_LEAST_DEPTH = 64  # below this, the columns cost less in the matmul than a kernel of their own


def FuseOneHot() -> tvm.transform.Pass:
    """Looks up the rows of a dense layer's weights, so that the indicator, bucketized and crossed
    columns in front of it are never built.

    Before::

        y = matmul(concat([x, sum(one_hot(ids, 10000), axis=1)], axis=1), weights)

    After::

        y = matmul(x, weights[:n]) + sum(pick(weights[n:], ids, 0), axis=1)

    Nor is a bag of words, whether counted, weighted or only marked.
    """
    return block_pass("FuseOneHot", lambda block: block.apply(_fuse, _fuse_counts))


def _unshaped(block: Block, value: Expr) -> Expr:
    """The value before any reshapes that keep the first and last axes."""
    while (call := block.call(value, "reshape")) is not None:
        old, new = shape_of(call.args[0]), shape_of(call)
        if len(old) < 2 or not (same(old[0], new[0]) and same(old[-1], new[-1])):
            break
        value = call.args[0]
    return value


def _pieces(block: Block, matrix: Expr) -> list[Expr]:
    concat = block.call(matrix, "concat")
    if concat is None or int(concat.attrs.axis) % 2 != 1:
        return [matrix]
    return [piece for part in concat.args[0].fields for piece in _pieces(block, part)]


def _hot_ids(block: Block, piece: Expr) -> Expr | None:
    """The ids, with a row for each of `piece`, whose one-hots add up to it."""
    piece = _unshaped(block, piece)
    if (total := block.call(piece, REDUCE)) is not None:
        axes, rank = attributes_of(total)["axes"], total.args[0].ty.ndim
        if attributes_of(total)["combiner"] != "sum" or {0, rank - 1} & set(axes):
            return None
        piece = total.args[0]
    call = block.call(piece, ONE_HOT)
    if call is None or [matching.uniform(block, x) for x in call.args[2:]] != [1, 0]:
        return None
    fits = (static(call.args[1]) or 0) >= _LEAST_DEPTH and dtype_of(call.args[0]) in INDEX_DTYPES
    return call.args[0] if fits else None


def _is_finite(weights: Expr) -> bool:
    """Whether the weights are constant, finite floats. Zero times infinity is NaN, which a lookup
    would not give."""
    is_known = is_constant(weights) and is_float(dtype_of(weights))
    return is_known and bool(np.isfinite(constant_array(weights)).all())


def _fuse(block: Block, value: Expr) -> Expr | None:
    if matching.matmul(block, value) is None or any(x.ty.ndim != 2 for x in value.args):
        return None
    pieces, weights = _pieces(block, value.args[0]), block.origin(value.args[1])
    ids = [_hot_ids(block, piece) for piece in pieces]
    widths = [static(shape_of(piece)[1]) for piece in pieces]
    if all(x is None for x in ids) or None in widths:
        return None
    if not _is_finite(weights):
        return None
    parts = np.split(constant_array(weights), np.cumsum([w or 0 for w in widths])[:-1])
    zero, terms = as_tensor(0, dtype_of(weights)), []
    for own, rows in zip(ids, parts, strict=True):
        if own is not None:
            batch, *others = shape_of(value)[0], *shape_of(own)[1:]
            if not same(shape_of(own)[0], batch):  # the concat has checked that they are equal
                own = block.emit(op.broadcast(own, [batch, *others]))
            picked, inner = block.emit(op.pick(constant(rows), own, zero)), range(1, own.ty.ndim)
            terms.append(op.reduce(picked, combiner="sum", axes=list(inner)) if inner else picked)
    if rest := [place for place, own in enumerate(ids) if own is None]:
        kept = [pieces[place] for place in rest]
        matrix = kept[0] if len(kept) == 1 else block.emit(relax.op.concat(kept, 1))
        terms.append(relax.op.matmul(matrix, constant(np.concatenate([parts[i] for i in rest]))))
    return functools.reduce(lambda a, b: relax.op.add(block.emit(a), block.emit(b)), terms)


def _counted_cells(block: Block, counts: Expr) -> tuple[Expr, bool] | None:
    """For a matrix that a bincount gives: the cell that each item counts for, or -1, and whether a
    cell stops at 1."""
    is_binary = False
    while True:
        if (call := matching.function_call(block, counts, "minimum")) is not None:
            if matching.uniform(block, call.args[1]) != 1:
                return None
            is_binary = True
        elif (call := block.call(counts, "astype")) is not None:
            if dtype_of(call) not in ("float32", "float64", *INDEX_DTYPES):
                return None
        elif (call := block.call(counts, "reshape")) is None:
            break
        counts = call.args[0]
    call = block.call(counts, SEGMENT_REDUCE)
    if call is None or len(call.args) > 3 or call.ty.ndim != 1 or dtype_of(call.args[1]) != "int64":
        return None
    way = (
        attributes_of(call)["combiner"],
        attributes_of(call)["order"],
        matching.uniform(block, call.args[0]),
    )
    is_wide = dtype_of(call) in ("float32", "float64", *INDEX_DTYPES)
    return (call.args[1], is_binary) if way == ("sum", "any", 1) and is_wide else None


def _fuse_counts(block: Block, value: Expr) -> Expr | None:
    if matching.matmul(block, value) is None or any(x.ty.ndim != 2 for x in value.args):
        return None
    counts, weights, scales = value.args[0], block.origin(value.args[1]), np.ones(1, "int8")
    if (call := matching.product(block, counts)) is not None:
        counts, factors = call.args[0], block.origin(call.args[1])
        if (
            not _is_finite(factors)
            or factors.ty.ndim != 1
            or not same_shape(shape_of(counts), shape_of(call))
        ):
            return None
        scales = constant_array(factors)
    found = _counted_cells(block, counts)
    if found is None or not _is_finite(weights) or shape_of(weights)[0] < _LEAST_DEPTH:
        return None
    cells = block.emit(op.drop_repeats(found[0])) if found[1] else found[0]
    depth = as_tensor(shape_of(weights)[0], "int64")
    table = constant(constant_array(weights) * scales[:, None])
    rows, columns = (
        block.emit(op.elementwise(cells, depth, function=f)) for f in ("floor_divide", "floor_mod")
    )
    return op.segment_reduce(table, rows, shape_of(value)[0], columns, combiner="sum", order="any")
