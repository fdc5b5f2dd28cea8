"""Turns the product of a one-hot and constant weights into a lookup."""

import functools

import numpy as np
import tvm
from tvm import relax

from .. import op
from ..ir.scalars import Expr, dtype_of, is_float, same, static
from ..ir.values import attributes_of, constant, constant_array, is_constant, shape_of
from ..op.dense import REDUCE
from ..op.indexing import ONE_HOT
from ..op.operands import INDEX_DTYPES, as_tensor
from . import matching
from .rewriting import Block, block_pass

_LEAST_DEPTH = 64  # below this, the columns cost less in the matmul than a kernel of their own


def FuseOneHot() -> tvm.transform.Pass:
    """Indicator, bucketized and crossed columns in front of a dense layer are never built.

    Before::

        y = matmul(concat([x, sum(one_hot(ids, 10000), axis=1)], axis=1), weights)

    After::

        y = matmul(x, weights[:n]) + sum(pick(weights[n:], ids, 0), axis=1)
    """
    return block_pass("FuseOneHot", lambda block: block.apply(_fuse))


def _unshaped(block: Block, value: Expr) -> Expr:
    """Through reshapes that keep the first and last axes."""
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


def _fuse(block: Block, value: Expr) -> Expr | None:
    if matching.matmul(block, value) is None or any(x.ty.ndim != 2 for x in value.args):
        return None
    pieces, weights = _pieces(block, value.args[0]), block.origin(value.args[1])
    ids = [_hot_ids(block, piece) for piece in pieces]
    widths = [static(shape_of(piece)[1]) for piece in pieces]
    if all(x is None for x in ids) or None in widths or not is_constant(weights):
        return None
    # Zero times infinity is NaN, which a lookup would not give.
    if not is_float(dtype_of(weights)) or not np.isfinite(constant_array(weights)).all():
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
